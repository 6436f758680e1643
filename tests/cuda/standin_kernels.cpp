// The ops that only CUDA has, with the shapes, layouts and demands of the real kernels. Where it
// can, a backward op differentiates its forward op with libtorch's autograd.
#include "standin.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/RNN.h>
#include <ATen/native/transformers/attention.h>
#include <cfloat>
#include <torch/csrc/autograd/autograd.h>

using at::Tensor;
using c10::Stack;
using standin::Call;
using Tensors = std::vector<Tensor>;

namespace {

// The gradients of `f` by `inputs`. Undefined inputs and cotangents are left out.
Tensors pull_back(const std::function<Tensors(const Tensors &)> &f, Tensors inputs,
                  const Tensors &cotangents) {
    const c10::impl::ForceDispatchKeyGuard recording(c10::default_included_set,
                                                     c10::default_excluded_set);
    const c10::InferenceMode normal(false);
    Tensors by, roots, seeds;
    for (Tensor &input : inputs)
        if (input.defined())
            by.push_back(input = input.clone().requires_grad_());
    const Tensors outputs = f(inputs);
    for (size_t i = 0; i < cotangents.size(); i++) {
        if (cotangents[i].defined()) {
            roots.push_back(outputs[i]);
            seeds.push_back(cotangents[i]);
        }
    }
    const Tensors found = torch::autograd::grad(roots, by, seeds, false, false, true);
    auto next = found.begin();
    for (Tensor &input : inputs)
        if (input.defined())
            input = (next++)->defined() ? next[-1].clone() : at::zeros_like(input);
    return inputs;
}

Tensor plus(const Tensor &x, const Tensor &bias) {
    return bias.defined() ? x + bias : x;
}

Tensor widened(const Tensor &x) {
    return x.defined() && x.element_size() < 4 ? x.to(at::kFloat) : x;
}

// Norms, softmax, convolutions and dropout
// ---------------------------------------------------------------

Stack batch_norm(const Call &c) {
    const auto [y, mean, rstd] = at::native_batch_norm(
        c.tensor("input"), c.tensor("weight"), c.tensor("bias"), c.tensor("running_mean"),
        c.tensor("running_var"), c["training"].toBool(), c["exponential_average_factor"].toDouble(),
        c["epsilon"].toDouble());
    return {y, mean, rstd, at::empty({0}, at::kByte)};
}

Stack batch_norm_backward(const Call &c) {
    const auto [x, weight, bias] = at::native_batch_norm_backward(
        c.tensor("grad_output"), c.tensor("input"), c.tensor("weight"), {}, {},
        c.tensor("save_mean"), c.tensor("save_var"), true, c["epsilon"].toDouble(),
        {true, true, true});
    return {x, weight, bias};
}

std::vector<int64_t> normalized_dims(const Call &c) {
    std::vector<int64_t> dims(c.integers("normalized_shape").size());
    std::iota(dims.begin(), dims.end(), -std::ssize(dims));
    return dims;
}

Stack rms_norm(const Call &c) {
    const Tensor x = widened(c.tensor("input")), weight = c.tensor("weight");
    const double eps = c["eps"].toOptional<double>().value_or(
        x.element_size() == sizeof(double) ? DBL_EPSILON : FLT_EPSILON);
    const Tensor rstd = (x.square().mean(normalized_dims(c), true) + eps).rsqrt();
    return {(weight.defined() ? x * rstd * weight : x * rstd).to(c.tensor("input").dtype()), rstd};
}

Stack rms_norm_backward(const Call &c) {
    const Tensor x = c.tensor("input"), weight = c.tensor("weight"), rstd = c.tensor("rstd");
    const Tensor grad = c.tensor("grad_out"), scaled = weight.defined() ? grad * weight : grad;
    const Tensor along = (scaled * x).mean(normalized_dims(c), true) * x * rstd.pow(3);
    const auto wanted = c["output_mask"].toBoolList();
    return {wanted[0] ? (scaled * rstd - along).to(x.dtype()) : Tensor(),
            wanted[1] && weight.defined()
                ? (grad * x * rstd).sum_to_size(weight.sizes()).to(weight.dtype())
                : Tensor()};
}

// On CUDA these take half precision and give single precision, and their backward ops the reverse.
Stack softmax(const Call &c) {
    const Tensor x = c["half_to_float"].toBool() ? widened(c.tensor("self")) : c.tensor("self");
    const int64_t dim = c["dim"].toInt();
    return {c.name() == "aten::_softmax" ? at::_softmax(x, dim, false)
                                         : at::_log_softmax(x, dim, false)};
}

Stack softmax_backward(const Call &c) {
    const Tensor grad = c.tensor("grad_output"), y = c.tensor("output");
    const auto kernel = c.name() == "aten::_softmax_backward_data" ? at::_softmax_backward_data
                                                                   : at::_log_softmax_backward_data;
    return {kernel(grad, y, c["dim"].toInt(), y.scalar_type()).to(c["input_dtype"].toScalarType())};
}

Stack convolution(const Call &c) {
    const Tensor x = c.tensor("self");
    const bool transposed = c.takes("output_padding");
    Tensor y = at::convolution(x, c.tensor("weight"), c.tensor("bias"), c.integers("stride"),
                               c.integers("padding"), c.integers("dilation"), transposed,
                               transposed ? c.integers("output_padding") : std::vector<int64_t>{0},
                               c.takes("groups") ? c["groups"].toInt() : x.size(1));
    if (c.takes("z"))
        y = y.add(c.tensor("z"), c["alpha"].toOptional<at::Scalar>().value_or(1));
    return {c.name().ends_with("relu") ? y.relu() : y};
}

Stack sample_grid(const Call &c) {
    return {at::grid_sampler_2d(c.tensor("self"), c.tensor("grid"), 0, 0, true)};
}

Stack sample_grid_backward(const Call &c) {
    const auto [x, grid] = at::grid_sampler_2d_backward(c.tensor("grad_output"), c.tensor("self"),
                                                        c.tensor("grid"), 0, 0, true, {true, true});
    return {x, grid};
}

Stack fused_dropout(const Call &c) {
    const double kept = c["p"].toDouble();
    const Tensor mask = at::empty_like(c.tensor("self"), at::kByte).bernoulli_(kept);
    return {c.tensor("self") * mask / kept, mask};
}

Stack masked_scale(const Call &c) {
    return {c.tensor("self") * c.tensor("mask") * c["scale"].toDouble()};
}

// Recurrent cells and layers --------------------------------------------------------------------

Stack lstm_cell(const Call &c) {
    const Tensors in = (plus(c.tensor("input_gates"), c.tensor("input_bias")) +
                        plus(c.tensor("hidden_gates"), c.tensor("hidden_bias")))
                           .chunk(4, 1);
    const Tensors gate = {in[0].sigmoid(), in[1].sigmoid(), in[2].tanh(), in[3].sigmoid()};
    const Tensor memory = gate[1] * c.tensor("cx") + gate[0] * gate[2];
    return {gate[3] * memory.tanh(), memory, at::cat(gate, 1)};
}

Stack lstm_cell_backward(const Call &c) {
    const Tensors gate = c.tensor("workspace").chunk(4, 1);
    const Tensor squashed = c.tensor("cy").tanh();
    const Tensor hidden = plus(at::zeros_like(squashed), c.tensor("grad_hy"));
    const Tensor memory = plus(hidden * gate[3] * (1 - squashed.square()), c.tensor("grad_cy"));
    const Tensor gates = at::cat({memory * gate[2] * gate[0] * (1 - gate[0]),
                                  memory * c.tensor("cx") * gate[1] * (1 - gate[1]),
                                  memory * gate[0] * (1 - gate[2].square()),
                                  hidden * squashed * gate[3] * (1 - gate[3])},
                                 1);
    return {gates, memory * gate[1], c["has_bias"].toBool() ? gates.sum(0) : Tensor()};
}

Stack gru_cell(const Call &c) {
    const Tensors x = plus(c.tensor("input_gates"), c.tensor("input_bias")).chunk(3, 1);
    const Tensors h = plus(c.tensor("hidden_gates"), c.tensor("hidden_bias")).chunk(3, 1);
    const Tensor reset = (x[0] + h[0]).sigmoid(), update = (x[1] + h[1]).sigmoid();
    const Tensor fresh = (x[2] + reset * h[2]).tanh();
    return {at::lerp(fresh, c.tensor("hx"), update),
            at::cat({reset, update, fresh, c.tensor("hx"), h[2]}, 1)};
}

Stack gru_cell_backward(const Call &c) {
    const Tensors saved = c.tensor("workspace").chunk(5, 1);
    const Tensor grad = c.tensor("grad_hy"), &reset = saved[0], &update = saved[1];
    const Tensor fresh = grad * (1 - update) * (1 - saved[2].square());
    const Tensor both = at::cat({fresh * saved[4] * reset * (1 - reset),
                                 grad * (saved[3] - saved[2]) * update * (1 - update)},
                                1);
    const Tensor x = at::cat({both, fresh}, 1), h = at::cat({both, fresh * reset}, 1);
    const bool biased = c["has_bias"].toBool();
    return {x, h, grad * update, biased ? x.sum(0) : Tensor(), biased ? h.sum(0) : Tensor()};
}

enum Mode { RELU, TANH, LSTM, GRU };

// Takes (input, hx, cx, weights...), and gives (output, hy, cy).
Tensors run_layers(const Call &c, const Tensors &given) {
    static const char *const names[] = {"aten::rnn_relu", "aten::rnn_tanh", "aten::lstm",
                                        "aten::gru"};
    const int64_t mode = c["mode"].toInt();
    const bool packed = !c.integers("batch_sizes").empty();
    Stack stack = {given[0]};
    if (packed)
        stack.emplace_back(at::tensor(c.integers("batch_sizes")));
    stack.push_back(mode == LSTM ? c10::IValue(Tensors{given[1], given[2]}) : given[1]);
    torch::jit::push(stack, Tensors(given.begin() + 3, given.end()),
                     c["weight_stride0"].toInt() >= 4, c["num_layers"], c["dropout"], c["train"],
                     c["bidirectional"]);
    if (!packed)
        stack.push_back(c["batch_first"]);
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(names[mode], packed ? "data" : "input")
        .callBoxed(stack);
    return {stack[0].toTensor(), stack[1].toTensor(),
            mode == LSTM ? stack[2].toTensor() : given[0].new_empty({0})};
}

Tensors layer_inputs(const Call &c) {
    Tensors all = c["weight"].toTensorVector();
    all.insert(all.begin(), {c.tensor("input"), c.tensor("hx"), c.tensor("cx")});
    return all;
}

Stack layers(const Call &c) {
    const Tensors found = run_layers(c, layer_inputs(c));
    return {found[0], found[1], found[2], at::zeros({c["train"].toBool() ? 64 : 0}, at::kByte),
            at::flatten_dense_tensors(c["weight"].toTensorVector())};
}

Stack layers_backward(const Call &c) {
    TORCH_CHECK(c["train"].toBool(), "cudnn RNN backward can only be called in training mode");
    TORCH_CHECK(c["dropout"].toDouble() == 0, "the stand-in keeps no dropout masks for its layers");
    const Tensors found =
        pull_back([&](const Tensors &given) { return run_layers(c, given); }, layer_inputs(c),
                  {c.tensor("grad_output"), c.tensor("grad_hy"),
                   c["mode"].toInt() == LSTM ? c.tensor("grad_cy") : Tensor()});
    const bool by_weights = c["output_mask"].toBoolList()[3];
    return {found[0], found[1], found[2],
            Tensors(by_weights ? found.begin() + 3 : found.end(), found.end())};
}

// What libtorch's composites call. Like the real one, it looks at where the weights are.
Tensors call_cudnn(Mode mode, const Tensor &input, const Tensor &sizes, at::TensorList state,
                   at::TensorList weights, int64_t count, double dropout, bool train,
                   bool bidirectional, bool batch_first) {
    (void)weights[0].storage();
    const int64_t hidden = state.back().size(2);
    const auto [output, hy, cy, reserve, flat] = at::_cudnn_rnn(
        input, weights, std::ssize(weights) / count / (1 + bidirectional), {}, state[0],
        mode == LSTM ? state[1] : Tensor(), mode, hidden,
        state[0].size(2) == hidden ? 0 : state[0].size(2), count, batch_first, dropout, train,
        bidirectional,
        sizes.defined() ? at::IntArrayRef(sizes.const_data_ptr<int64_t>(), sizes.numel())
                        : at::IntArrayRef(),
        {});
    return {output, hy, cy};
}

template <Mode mode, typename Stub, typename PackedStub>
void send_to_cudnn(Stub &stub, PackedStub &packed) {
    stub.set_cuda_dispatch_ptr([](Tensor &output, Tensor &hy, const Tensor &input, const Tensor &hx,
                                  at::TensorList weights, bool, auto... settings) {
        const Tensors found = call_cudnn(mode, input, {}, hx, weights, settings...);
        output = found[0], hy = found[1];
    });
    packed.set_cuda_dispatch_ptr([](Tensor &output, Tensor &hy, const Tensor &data,
                                    const Tensor &sizes, const Tensor &hx, at::TensorList weights,
                                    bool, auto... settings) {
        const Tensors found = call_cudnn(mode, data, sizes, hx, weights, settings..., false);
        output = found[0], hy = found[1];
    });
}

// Attention -------------------------------------------------------------------------------------

bool is_kind(const Call &c, const char *kind) {
    return c.name().find(kind) != std::string::npos;
}

Tensor for_each_head(const Tensor &x, const Tensor &query) {
    return widened(x).repeat_interleave(query.size(1) / x.size(1), 1);
}

// Takes (query, key, value, bias), and gives (output, logsumexp). As in the real kernels, the seed
// decides the dropout mask of the whole batch.
Tensors attend(const Call &c, const Tensors &given, const Tensor &seed) {
    const Tensor &query = given[0], &bias = given[3];
    TORCH_CHECK(query.dim() == 4 && query.stride(3) == 1,
                "the query must be [N, H, T, contiguous]");
    const double scale = c["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(3)));
    Tensor scores = plus(widened(query).matmul(for_each_head(given[1], query).mT()) * scale, bias);
    if (c["is_causal"].toBool()) { // flash attention aligns the last query with the last key
        const int64_t shift = is_kind(c, "flash") ? scores.size(3) - scores.size(2) : 0;
        scores = scores.masked_fill(at::ones_like(scores, at::kBool).triu(1 + shift), -INFINITY);
    }
    Tensor weights = at::_safe_softmax(scores, -1);
    if (const double dropped = c["dropout_p"].toDouble(); dropped > 0) {
        const auto generator = at::detail::createCPUGenerator(seed.flatten()[0].item<int64_t>());
        weights = weights * at::rand(scores.sizes(), generator).ge(dropped) / (1 - dropped);
    }
    const Tensor output = weights.matmul(for_each_head(given[2], query)).to(query.dtype());
    return {output.transpose(1, 2).contiguous().transpose(1, 2), scores.logsumexp(-1)};
}

Tensors attention_inputs(const Call &c) {
    const Tensor query = c.tensor("query"), bias = c.tensor("attn_bias");
    if (bias.defined() && is_kind(c, "efficient")) {
        TORCH_CHECK(bias.dim() == 4 && bias.size(0) == query.size(0), "attn_bias: wrong shape");
        for (const int64_t dim : {0, 1, 2})
            TORCH_CHECK(bias.size(dim) == 1 || bias.stride(dim) * bias.element_size() % 16 == 0,
                        "attn_bias is not correctly aligned");
    }
    return {query, c.tensor("key"), c.tensor("value"), bias};
}

Stack attention(const Call &c) {
    const Tensor seed = c["dropout_p"].toDouble() > 0 ? at::randint(INT32_MAX, {}, at::kLong)
                                                      : at::zeros({}, at::kLong);
    const Tensors found = attend(c, attention_inputs(c), seed);
    const Tensor &output = found[0], &total = found[1], offset = at::zeros({}, at::kLong);
    const int64_t queries = output.size(2), keys = c.tensor("key").size(2);
    if (is_kind(c, "flash"))
        return {output,           total,   Tensor(),
                Tensor(),         queries, keys,
                seed.repeat({2}), offset,  output.new_empty({0})};
    const bool wanted = c["compute_log_sumexp"].toBool();
    if (is_kind(c, "cudnn"))
        return {output,   wanted ? total.unsqueeze(-1) : Tensor(),
                Tensor(), Tensor(),
                queries,  keys,
                seed,     offset,
                Tensor()};
    return {output, at::constant_pad_nd(total, {0, wanted ? -queries & 31 : -queries}), seed,
            offset};
}

Stack attention_backward(const Call &c) {
    const Tensor total = c.tensor("logsumexp");
    TORCH_CHECK(total.defined() && total.size(2) >= c.tensor("query").size(2),
                "the forward pass has kept no logsumexp");
    const bool efficient = is_kind(c, "efficient");
    const Tensors found =
        pull_back([&](const Tensors &given) { return attend(c, given, c.tensor("philox_seed")); },
                  attention_inputs(c), {c.tensor(efficient ? "grad_out_" : "grad_out")});
    Stack gradients = {found[0], found[1], found[2]};
    if (efficient)
        gradients.emplace_back(c["grad_input_mask"].toBoolList()[3] ? found[3] : Tensor());
    return gradients;
}

// The first kernel that the user allows and that takes the call, in any dtype.
int64_t choose_attention(const Tensor &query, const Tensor &key, const Tensor &value,
                         const std::optional<Tensor> &mask, double, bool causal,
                         std::optional<double>, bool) {
    const at::Context &allowed = at::globalContext();
    bool fused = query.dim() == 4 && query.numel() > 0 && key.numel() > 0;
    for (const Tensor &x : {query, key, value})
        fused = fused && x.dim() == 4 && x.size(0) == query.size(0) && x.stride(3) == 1;
    const bool masked = mask && mask->defined();
    at::SDPBackend chosen = at::SDPBackend::math;
    if (fused && allowed.userEnabledFlashSDP() && !masked && value.size(3) == query.size(3) &&
        (!causal || query.size(2) == key.size(2)))
        chosen = at::SDPBackend::flash_attention;
    else if (fused && allowed.userEnabledMemEfficientSDP() && query.size(1) == key.size(1))
        chosen = at::SDPBackend::efficient_attention;
    else if (fused && allowed.userEnabledCuDNNSDP() && !(masked && mask->requires_grad()))
        chosen = at::SDPBackend::cudnn_attention;
    return static_cast<int64_t>(chosen);
}

} // namespace

const std::unordered_map<std::string, standin::Kernel> &standin::own_kernels() {
    static const std::unordered_map<std::string, Kernel> kernels = {
        {"aten::cudnn_batch_norm", batch_norm},
        {"aten::cudnn_batch_norm_backward", batch_norm_backward},
        {"aten::_fused_rms_norm", rms_norm},
        {"aten::_fused_rms_norm_backward", rms_norm_backward},
        {"aten::_softmax", softmax},
        {"aten::_log_softmax", softmax},
        {"aten::_softmax_backward_data", softmax_backward},
        {"aten::_log_softmax_backward_data", softmax_backward},
        {"aten::cudnn_convolution", convolution},
        {"aten::cudnn_convolution_transpose", convolution},
        {"aten::cudnn_convolution_relu", convolution},
        {"aten::cudnn_convolution_add_relu", convolution},
        {"aten::_conv_depthwise2d", convolution},
        {"aten::conv_depthwise3d", convolution},
        {"aten::cudnn_grid_sampler", sample_grid},
        {"aten::cudnn_grid_sampler_backward", sample_grid_backward},
        {"aten::_fused_dropout", fused_dropout},
        {"aten::_masked_scale", masked_scale},
        {"aten::_use_cudnn_ctc_loss", [](const Call &) { return Stack{false}; }},
        {"aten::_use_miopen_ctc_loss", [](const Call &) { return Stack{false}; }},
        {"aten::_thnn_fused_lstm_cell", lstm_cell},
        {"aten::_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
        {"aten::_thnn_fused_gru_cell", gru_cell},
        {"aten::_thnn_fused_gru_cell_backward", gru_cell_backward},
        {"aten::_cudnn_rnn", layers},
        {"aten::_cudnn_rnn_backward", layers_backward},
        {"aten::_scaled_dot_product_flash_attention", attention},
        {"aten::_scaled_dot_product_flash_attention_backward", attention_backward},
        {"aten::_scaled_dot_product_efficient_attention", attention},
        {"aten::_scaled_dot_product_efficient_attention_backward", attention_backward},
        {"aten::_scaled_dot_product_cudnn_attention", attention},
        {"aten::_scaled_dot_product_cudnn_attention_backward", attention_backward},
    };
    return kernels;
}

void standin::install_choices() {
    using namespace at::native;
    _fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
    send_to_cudnn<RELU>(rnn_relu_cudnn_stub, rnn_relu_packed_cudnn_stub);
    send_to_cudnn<TANH>(rnn_tanh_cudnn_stub, rnn_tanh_packed_cudnn_stub);
    send_to_cudnn<GRU>(gru_cudnn_stub, gru_packed_cudnn_stub);
    lstm_cudnn_stub.set_cuda_dispatch_ptr([](Tensor &output, Tensor &hy, Tensor &cy,
                                             const Tensor &input, at::TensorList state,
                                             at::TensorList weights, bool, auto... settings) {
        const Tensors found = call_cudnn(LSTM, input, {}, state, weights, settings...);
        output = found[0], hy = found[1], cy = found[2];
    });
    lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(
        [](Tensor &output, Tensor &hy, Tensor &cy, const Tensor &data, const Tensor &sizes,
           at::TensorList state, at::TensorList weights, bool, auto... settings) {
            const Tensors found = call_cudnn(LSTM, data, sizes, state, weights, settings..., false);
            output = found[0], hy = found[1], cy = found[2];
        });
}
