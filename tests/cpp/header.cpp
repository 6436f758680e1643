// The C++ header, on lambdas, modules, TorchScript and custom ops.
#include <batchlift/batchlift.hpp>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/library.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

#include <check.h>
#include <filesystem>
#include <fstream>
#include <future>
#include <unistd.h>

namespace bl = batchlift;
using at::Tensor;

namespace {

#define assert_close(actual, expected)                                                             \
    ck_assert((actual).sizes() == (expected).sizes() && at::allclose(actual, expected, 1e-4, 1e-5))

// The text of the exception of type E that `work` throws.
template <typename E> std::string thrown(const std::function<void()> &work) {
    try {
        work();
    } catch (const E &error) {
        return error.what();
    }
    return "nothing was thrown";
}

#define assert_throws(type, expression, text)                                                      \
    do {                                                                                           \
        const std::string message = thrown<type>([&] { expression; });                             \
        ck_assert_msg(message.find(text) != std::string::npos, "%.900s", message.c_str());         \
    } while (0)

Tensor cubes(const Tensor &x) {
    return x.pow(3).sum();
}

START_TEST(transforms_take_functions_and_lambdas) {
    const Tensor x = at::randn({3}), v = at::randn({3}), xs = at::randn({4, 3});
    assert_close(bl::vmap(bl::grad(cubes), {.chunk_size = 3})(xs), 3 * xs * xs);
    assert_close(bl::compile(bl::vmap(bl::grad(cubes)))(xs), 3 * xs * xs);
    assert_close(bl::hessian(cubes)(x), (6 * x).diag());
    assert_close(bl::hvp(cubes)({x}, v), 6 * x * v);
    const auto sine = [](const Tensor &t) { return t.sin(); };
    assert_close(bl::jacrev(sine)(x), x.cos().diag());
    assert_close(bl::jacfwd(sine, {.chunk_size = 2})(x), x.cos().diag());
    assert_close(std::get<1>(bl::jvp(sine)({x}, v)), x.cos() * v);
    const auto [y, pullback] = bl::vjp(sine)(x);
    assert_close(y, x.sin());
    assert_close(bl::vmap(pullback)(xs), xs * x.cos());
    bl::check(sine, {xs});
    ck_assert_str_eq(std::get<1>(bl::report(bl::vmap(sine))(xs)).at(0).op.c_str(), "sin");
}
END_TEST

START_TEST(trees_and_aux_keep_their_types) {
    const auto f = [](const std::vector<Tensor> &ws, double scale, const Tensor &x) {
        return bl::WithAux{(ws[0] * ws[1] * bl::stop_gradient(x) * scale + x).sum(),
                           std::string("aux")};
    };
    const Tensor a = at::randn({2}), b = at::randn({2}), x = at::randn({2});
    const auto [gradients, aux] = bl::grad<0, 2>(f)({a, b}, 2, x);
    assert_close(std::get<0>(gradients).at(1), 2 * a * x);
    assert_close(std::get<1>(gradients), at::ones({2}));
    ck_assert_str_eq(aux.c_str(), "aux");
    assert_close(std::get<1>(bl::grad_and_value(f)({a, b}, 0, x)).result, x.sum());
    assert_close(bl::hessian(f)({a, b}, 1, x).result.at(0).at(1), x.diag());
    assert_close(bl::stack_trees<bl::Parameters>({{{"w", a}}, {{"w", b}}}).at("w"),
                 at::stack({a, b}));
}
END_TEST

START_TEST(errors_are_exceptions) {
    const Tensor x = at::randn({2, 3});
    assert_throws(bl::Error, bl::vmap(cubes, {.in_dims = 2})(x), "no such dim");
    assert_throws(
        std::out_of_range,
        bl::vmap(bl::grad([](const Tensor &) -> Tensor { throw std::out_of_range("mine"); }))(x),
        "mine");
    assert_throws(c10::IndexError, bl::vmap([](const Tensor &t) { return t.sum(3); })(x),
                  "per example");
    const auto reading = [](const Tensor &t) { return t * *t.data_ptr<float>(); };
    assert_throws(c10::Error, bl::vmap(reading, {.fallback = BL_FALLBACK_ERROR})(x), "Use cond");
    assert_close(bl::vmap(reading)(x), x * x.slice(1, 0, 1));
    assert_throws(bl::Error, bl::grad([](const Tensor &t) { return t; })(x), "scalar");
    assert_close(bl::vmap(cubes)(x), x.pow(3).sum(1));
}
END_TEST

template <typename Module, typename Loss>
void compare_with_backward(const Module &module, Loss loss, const Tensor &xs) {
    const auto f = bl::grad(bl::with_parameters(module, loss));
    const bl::Parameters all =
        bl::vmap(f, {.in_dims = bl::tuple(bl::none, 0), .fallback = BL_FALLBACK_ERROR})(
            bl::parameters(module), xs);
    ck_assert(!all.empty());
    for (int64_t i = 0; i < xs.size(0); i++) {
        loss(xs[i]).backward();
        bl::detail::each_parameter(module, [&](const std::string &name, const Tensor &parameter) {
            assert_close(all.at(name)[i], parameter.grad());
            parameter.grad().zero_();
        });
    }
}

START_TEST(an_unmodified_module_gets_per_example_gradients) {
    torch::nn::GRU gru(3, 4);
    compare_with_backward(
        gru, [&](const Tensor &x) { return std::get<0>(gru->forward(x)).square().sum(); },
        at::randn({3, 5, 1, 3}));
}
END_TEST

START_TEST(a_saved_model_is_a_function) {
    const auto [model, parameters] = bl::load_model(TEST_MODELS "/script.pt");
    const Tensor xs = at::randn({4, 3}), w = parameters.at("first.weight");
    const Tensor slopes = 1 - at::linear(xs, w, parameters.at("first.bias")).tanh().square();
    assert_close(
        bl::vmap(bl::jacfwd<1>(model), {.in_dims = bl::tuple(bl::none, 0)})(parameters, xs),
        at::arange(1, 4).unsqueeze(1) * (w * slopes.unsqueeze(1)).matmul(w));

    using Signature = std::map<std::string, bl::Value>(Tensor, bl::Parameters, int);
    const auto [exported, own] = bl::load_exported_model<Signature>(TEST_MODELS "/torch-2.9.pt2");
    const auto outputs = exported(own, xs, {{"rows", at::ones(9)}}, 2);
    ck_assert(outputs.at("y").as<Tensor>().sizes() == xs.sizes());
    assert_throws(bl::Error, exported(own, xs, {{"rows", at::ones(9)}}, 3), "`count` is 3");
    assert_throws(bl::Error, bl::load_exported_model(TEST_MODELS "/script.pt"), "TorchScript");
}
END_TEST

START_TEST(a_loaded_torchscript_module_does_too) {
    torch::jit::Module made("Model");
    made.register_parameter("w", at::randn({3, 3}).requires_grad_(), false);
    made.define("def forward(self, x):\n"
                "    for _ in range(2):\n"
                "        x = torch.tanh(self.w @ x) * 2 + x\n"
                "    return x.sum()\n");
    std::stringstream file;
    made.save(file);
    torch::jit::Module loaded = torch::jit::load(file);
    const auto loss = [&](const Tensor &x) { return loaded.forward({x}).toTensor(); };
    const Tensor w = loaded.attr("w").toTensor();
    for (int round = 0; round < 4; round++)
        loss(at::randn({3}));
    const Tensor x = at::randn({3});
    assert_close(bl::grad(bl::substitute(loss, w))(w.detach(), x),
                 torch::autograd::grad({loss(x)}, {w})[0]);
    for (int round = 0; round < 4; round++) // the interpreter optimises after a few runs
        compare_with_backward(loaded, loss, at::randn({3, 3}));
}
END_TEST

START_TEST(a_script_is_unoptimised_only_inside_a_transform) {
    torch::jit::Module model("Model");
    const Tensor w = at::randn({3, 3}).requires_grad_(), xs = at::randn({4, 3});
    model.register_parameter("w", w, false);
    model.define("def forward(self, x):\n"
                 "    return torch.tanh(self.w @ x) * 2 + x\n");
    const auto script = [&](const Tensor &x) { return model.forward({x}).toTensor(); };
    const Tensor slopes = 2 / xs.mm(w.t()).cosh().square();
    for (int round = 0; round < 8; round++) { // cold, then beside ordinary calls
        assert_close(bl::vmap(bl::jacfwd(script))(xs), slopes.unsqueeze(2) * w + at::eye(3));
        bl::with_parameters(model, script)(bl::parameters(model), xs[0]);
        if (round >= 3)
            assert_close(torch::autograd::grad({script(xs[0]).sum()}, {w})[0],
                         slopes[0].outer(xs[0]));
    }
    ck_assert(script(xs[0]).grad_fn()->name().find("DifferentiableGraph") != std::string::npos);
}
END_TEST

// Source that is defined from C++ has no name for a fork.
struct KnowsFork : torch::jit::NativeResolver {
    std::shared_ptr<torch::jit::SugaredValue>
    resolveValue(const std::string &name, torch::jit::GraphFunction &function,
                 const torch::jit::SourceRange &place) override {
        if (name == "fork")
            return torch::jit::SpecialFormValue::create(c10::prim::fork);
        return NativeResolver::resolveValue(name, function, place);
    }
};

START_TEST(substitution_follows_a_fork_and_refuses_a_thread) {
    torch::jit::Module model("Model");
    const Tensor w = at::ones({}).requires_grad_(), x = at::full({}, 3.0);
    model.register_parameter("w", w, false);
    model.define("def scale(self, x):\n"
                 "    return self.w * x\n"
                 "def forward(self, x):\n"
                 "    return self.w * x + torch.wait(fork(self.scale, x))\n",
                 std::make_shared<KnowsFork>());
    const auto script = [&](const Tensor &t) { return model.forward({t}).toTensor(); };
    for (int round = 0; round < 4; round++)
        assert_close(bl::grad(bl::with_parameters(model, script))(bl::parameters(model), x).at("w"),
                     2 * x);

    const auto elsewhere = [&](const Tensor &t) {
        return std::async(std::launch::async, [&] { return (w * t).sin(); }).get();
    };
    const auto threaded = [&](const Tensor &t) { return w * t + elsewhere(t); };
    assert_throws(std::exception, bl::grad(bl::substitute(threaded, w))(w, x), "another thread");
    assert_throws(std::exception, bl::substitute(elsewhere, w)(2 * w, x), "another thread");
    assert_close(bl::substitute(script, w)(elsewhere(x), elsewhere(x)), 2 * x.sin().square());
}
END_TEST

START_TEST(hooks_and_plain_autograd_are_right_or_refused) {
    const Tensor w = at::ones({}).requires_grad_(), xs = at::randn({3});
    const auto hooked = [&](const Tensor &x) {
        const Tensor y = w * x;
        y.register_hook([](const Tensor &gradient) { return -gradient; });
        return y.square();
    };
    assert_close(bl::vmap(bl::grad(hooked))(xs), -2 * xs);
    assert_close(torch::autograd::grad({bl::vmap(hooked)(xs).sum()}, {w})[0], -2 * xs.dot(xs));
    assert_throws(c10::Error, bl::vmap(hooked, {.fallback = BL_FALLBACK_ERROR})(xs),
                  "register_hook does not work");
    assert_throws(c10::Error, bl::grad(bl::grad(hooked))(xs[0]), "outer of two grads");
    const auto backward = [&](const Tensor &x) {
        (w * x).backward();
        return x;
    };
    assert_throws(c10::Error, bl::vmap(backward)(xs), "backward() cannot follow");
    const auto slope = [&](const Tensor &x) {
        return torch::autograd::grad({w * x}, {w}, {}, false, false, true)[0];
    };
    assert_close(bl::vmap(slope)(xs), xs);
    const auto force = [](const Tensor &x) {
        const Tensor position = x.detach().requires_grad_();
        return torch::autograd::grad({position.sin()}, {position})[0];
    };
    assert_close(bl::vmap(force)(xs), xs.cos());
}
END_TEST

START_TEST(examples_may_disagree_and_be_ragged) {
    const Tensor xs = at::tensor({1.0F, -2.0F, 3.0F, -4.0F});
    const auto branch = [](const Tensor &x) { return (x > 0).item<bool>() ? x.sqrt() : -x; };
    assert_close(bl::vmap(branch, {.memory_budget = 64})(xs), at::where(xs > 0, xs.sqrt(), -xs));
    const auto twice = bl::vmap([](const Tensor &x) { return 2 * x; });
    const bl::Function<bl::Ragged(bl::Ragged)> over_ragged(twice.handle());
    assert_close(over_ragged({{xs, xs.slice(0, 1)}}).examples[1], 2 * xs.slice(0, 1));
    assert_close(over_ragged({{xs, -xs}}).examples[1], -2 * xs);
}
END_TEST

struct Cube : torch::autograd::Function<Cube> {
    static Tensor forward(torch::autograd::AutogradContext *context, const Tensor &x) {
        context->save_for_backward({x});
        return x.pow(3);
    }
    static std::vector<Tensor> backward(torch::autograd::AutogradContext *context,
                                        std::vector<Tensor> cotangents) {
        return {3 * context->get_saved_variables()[0].square() * cotangents[0]};
    }
};

// Its derivative is not that of its forward pass, so that it shows which one is used.
struct Rounded : torch::autograd::Function<Rounded> {
    static Tensor forward(torch::autograd::AutogradContext *, const Tensor &x, const Tensor &y) {
        return (x + y).round();
    }
    static std::vector<Tensor> backward(torch::autograd::AutogradContext *,
                                        std::vector<Tensor> cotangents) {
        return {2 * cotangents[0], cotangents[0]};
    }
};

START_TEST(an_autograd_function_is_right_or_refused) {
    const auto f = [](const Tensor &x) { return Cube::apply(x).square(); };
    const Tensor xs = at::randn({3});
    assert_close(bl::vmap(bl::grad(f))(xs), 6 * xs.pow(5));
    assert_close(bl::jacrev(bl::vmap(f))(xs), (6 * xs.pow(5)).diag());
    assert_close(bl::grad(bl::grad(f))(xs[0]), 30 * xs[0].pow(4));
    assert_close(bl::vmap(bl::grad(bl::grad(bl::grad(f))))(xs), 120 * xs.pow(3));
    assert_close(bl::jacrev(bl::vmap(bl::grad(f)))(xs), (30 * xs.pow(4)).diag());
    const Tensor w = at::full({}, 2.0).requires_grad_();
    const auto weighted = [&](const Tensor &x) { return f(w * x); };
    assert_close(torch::autograd::grad({bl::vmap(bl::grad(weighted))(xs).sum()}, {w})[0],
                 36 * 32 * xs.pow(5).sum());

    const auto rounding = [](const Tensor &x) { return Rounded::apply(x, x.detach()).square(); };
    assert_close(bl::vmap(bl::grad(bl::grad(rounding)))(xs), at::full({3}, 8.0));
    const auto entangled = [](const Tensor &x) { return Rounded::apply(x, 2 * x).square(); };
    assert_throws(std::exception, bl::grad(bl::grad(entangled))(xs[0]), "batchlift::custom");

    const auto cube = bl::custom(
        [](const Tensor &x) { return x.pow(3); },
        {.vjp = [](const std::tuple<Tensor> &args, const Tensor &, const Tensor &cotangent) {
            return std::tuple(3 * std::get<0>(args).square() * cotangent);
        }});
    assert_close(bl::jacrev(bl::vmap(cube))(xs), (3 * xs * xs).diag());
}
END_TEST

Tensor raw_total(const Tensor &x, double scale) {
    const Tensor dense = x.contiguous();
    const float *data = dense.const_data_ptr<float>();
    return at::scalar_tensor(scale * std::accumulate(data, data + dense.numel(), 0.0), x.options());
}

template <typename Signature> auto op(const char *name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

START_TEST(a_custom_op_loops_until_it_has_a_rule) {
    torch::Library library(torch::Library::DEF, "mylib", std::nullopt, __FILE__, __LINE__);
    library.def("total(Tensor x, float scale) -> Tensor");
    library.impl("total", torch::dispatch(c10::DispatchKey::CPU, raw_total));
    const auto f = [](const Tensor &x) {
        return op<decltype(raw_total)>("mylib::total").call(x, 2);
    };
    const Tensor xs = at::randn({4, 3});
    assert_close(bl::vmap(f, {.fallback = BL_FALLBACK_ALLOW})(xs), 2 * xs.sum(1));
    assert_throws(c10::Error, bl::vmap(f, {.fallback = BL_FALLBACK_ERROR})(xs),
                  "mylib::total has no batching rule");
    bl::register_batching_rule("mylib::total",
                               [](const std::tuple<Tensor, double> &args, const bl::Value &, int) {
                                   return std::get<0>(args).flatten(1).sum(1) * std::get<1>(args);
                               });
    assert_close(bl::vmap(f, {.fallback = BL_FALLBACK_ERROR})(xs), 2 * xs.sum(1));
}
END_TEST

Tensor tracked_cube(const Tensor &x) {
    return Cube::apply(x);
}

START_TEST(a_custom_op_s_autograd_kernel_nests) {
    torch::Library library(torch::Library::DEF, "otherlib", std::nullopt, __FILE__, __LINE__);
    library.def("cube(Tensor x) -> Tensor");
    library.impl("cube", torch::dispatch(c10::DispatchKey::Autograd, tracked_cube));
    const auto f = [](const Tensor &x) {
        return op<decltype(tracked_cube)>("otherlib::cube").call(x).square();
    };
    const Tensor x = at::randn({});
    assert_close(bl::grad(bl::grad(f))(x), 30 * x.pow(4));
}
END_TEST

START_TEST(control_flow_takes_lambdas) {
    const Tensor xs = at::tensor({4.0, -1.0});
    const auto root = [](const Tensor &x) { return x.sqrt(); };
    const auto choose = [&](const Tensor &x) {
        return bl::cond(x > 0, root, cubes, x) + bl::switch_on(x < 0, std::tuple(root, cubes), x);
    };
    assert_close(bl::vmap(bl::grad(choose))(xs), at::tensor({0.5, 6.0}));

    const auto small = [](const Tensor &x) { return x < 10; };
    const auto twice = [](const Tensor &x) { return 2 * x; };
    const auto [last, cut_short] =
        bl::vmap([&](const Tensor &x) { return bl::while_loop(small, twice, x, 3); })(xs);
    assert_close(last, at::tensor({16.0, -8.0}));
    ck_assert(cut_short.equal(xs < 0));
    ck_assert_int_eq(bl::while_loop(small, twice, 3).item<int>(), 12);

    const auto add = [](const Tensor &sum, const Tensor &x) { return std::pair(sum + x, sum); };
    assert_close(bl::scan(add, xs[0], xs, {.reverse = true}).second, at::tensor({3.0, 4.0}));
}
END_TEST

START_TEST(elementwise_functions_take_tensors) {
    assert_close(bl::cbrt(at::tensor({-8.0})), at::tensor({-2.0}));
    assert_close(bl::reduce_precision(at::tensor({1.3}), 5, 1), at::tensor({1.5}));
    ck_assert_int_eq(bl::popcount(at::tensor({7})).item<int>(), 3);
    ck_assert_int_eq(bl::count_leading_zeros(at::tensor({7})).item<int>(), 29);
}
END_TEST

START_TEST(a_module_s_jacobian_is_exported) {
    torch::nn::Linear layer(3, 2);
    const auto f = bl::vmap(bl::jacrev([&](const Tensor &x) { return layer(x).tanh(); }));
    const Tensor xs = at::randn({4, 3});
    const auto path =
        std::filesystem::temp_directory_path() / ("batchlift-" + std::to_string(getpid()));
    assert_throws(bl::Error, bl::export_onnx(path, f, {xs}, {.opset = 12}), "opset");
    bl::export_onnx(path, f, {xs}, {.input_names = {"points"}, .output_names = {"slopes"}});
    std::ifstream file(path);
    const std::string model(std::istreambuf_iterator<char>(file), {});
    std::filesystem::remove(path);
    for (const char *part : {"points", "Tanh", "slopes"})
        ck_assert(model.find(part) != std::string::npos);
}
END_TEST

START_TEST(statistics_of_gradients_keep_their_types) {
    using Params = std::map<std::string, Tensor>;
    const Params params{{"w", at::randn({3})}, {"b", at::randn({})}};
    const Tensor xs = at::randn({4, 3}), scale = at::full({}, 2.0);
    const Tensor formed = at::cat({xs, at::ones({4, 1})}, 1), gram = formed.mm(formed.t());
    const auto loss = [](const Params &p, const Tensor &x) { return p.at("w").dot(x) + p.at("b"); };
    assert_close(bl::grad_gram(loss)(params, xs), gram);
    assert_close(bl::grad_gram(loss, {}, bl::TwoBatches{})(params, {xs.slice(0, 0, 1)}, {xs}),
                 gram.slice(0, 0, 1));
    assert_close(bl::grad_dots(loss)(params, {{"w", xs}, {"b", at::ones({4})}}, xs), gram);
    assert_close(bl::grad_squares(loss)(params, xs).at("w"), xs.square().sum(0));
    const auto project = bl::grad_projections(loss, 5, 7);
    const Tensor one_id = at::zeros({4}, at::kLong);
    assert_close(bl::grad_projections(loss, 5, 7, {}, bl::ByGroup{})(params, one_id, xs),
                 project(params, xs).sum(0, true));

    const auto scaled = [&](const Params &p, const Tensor &x, const Tensor &by) {
        return bl::WithAux{loss(p, x) * by, x.sum()};
    };
    const std::map<std::string, double> bounds{{"w", 1e9}, {"b", 0.5}};
    const auto [sum, norms, aux] = bl::clipped_grad(
        scaled, bounds, {.in_dims = bl::tuple(bl::none, 0, bl::none)})(params, xs, scale);
    assert_close(sum.at("w"), 2 * xs.sum(0));
    assert_close(sum.at("b"), at::full({}, 2.0));
    assert_close(norms.at("w"), 2 * xs.norm(2, 1));
    assert_close(aux, xs.sum(1));
}
END_TEST

START_TEST(clipping_and_collectives) {
    const Tensor w = at::randn({3}), xs = at::randn({4, 3}), lengths = xs.norm(2, 1);
    const auto loss = [](const Tensor &weights, const Tensor &x) { return weights.dot(x); };
    const auto [sum, norms] = bl::clipped_grad(loss, 1)(w, xs);
    assert_close(sum, (xs / lengths.clamp_min(1).unsqueeze(1)).sum(0));
    assert_close(norms, lengths);
    assert_close(bl::grad_norms(loss, {.chunk_size = 3})(w, xs), lengths);
    const auto wide = bl::clipped_grad(loss, 1, {.float32_sum = true, .record_each_call = true});
    const Tensor one = at::ones({1}, at::kBFloat16);
    assert_close(std::get<0>(wide(one, one.expand({1029, 1}))), at::full({1}, 1029.0));
    const auto swapped = [](const Tensor &x) {
        return bl::axis_permute(x, "i", {{0, 1}, {1, 0}, {2, 3}, {3, 2}}) - bl::axis_mean(x, "i") +
               bl::axis_index("i") * bl::axis_size("i");
    };
    assert_close(bl::vmap(swapped, {.axis_name = "i"})(xs),
                 xs.view({2, 2, 3}).flip(1).view({4, 3}) - xs.mean(0) +
                     at::arange(4).unsqueeze(1) * 4);
}
END_TEST

} // namespace

int main() {
    Suite *suite = suite_create("cpp");
    TCase *group = tcase_create("header");
    for (const TTest *test :
         {transforms_take_functions_and_lambdas, control_flow_takes_lambdas,
          elementwise_functions_take_tensors, trees_and_aux_keep_their_types, errors_are_exceptions,
          a_module_s_jacobian_is_exported, an_unmodified_module_gets_per_example_gradients,
          clipping_and_collectives, statistics_of_gradients_keep_their_types,
          a_saved_model_is_a_function, a_loaded_torchscript_module_does_too,
          a_script_is_unoptimised_only_inside_a_transform,
          substitution_follows_a_fork_and_refuses_a_thread, examples_may_disagree_and_be_ragged,
          hooks_and_plain_autograd_are_right_or_refused, an_autograd_function_is_right_or_refused,
          a_custom_op_loops_until_it_has_a_rule, a_custom_op_s_autograd_kernel_nests})
        tcase_add_test(group, test);
    tcase_add_checked_fixture(group, [] { at::manual_seed(0); }, nullptr);
    tcase_set_timeout(group, 300);
    suite_add_tcase(suite, group);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed == 0 ? 0 : 1;
}
