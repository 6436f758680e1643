/* How a derivative level runs an op: through libtorch's autograd, and from there one level down. */
#include "autodiff/derivative.h"

#include "autodiff/derivative_rule.h"
#include "value/tensor.h"
#include "value/tree.h"
#include "vmap/batch_level.h"

#include <batchlift/ops.h>
#include <batchlift/transforms.h>

static const level_type reverse_type = {.name = "grad",
                                        .run = derivative_run,
                                        .own_versions = true,
                                        .keeps_graph = true,
                                        .follow_function = derivative_follow_function};
static const level_type forward_type = {.name = "jvp", .run = derivative_run, .own_versions = true};

derivative_level *as_derivative(level *any) {
    return any && any->type->run == derivative_run ? (derivative_level *)any : NULL;
}

bl_value derivative_below(derivative_level *self, bl_value (*work)(void *context), void *context) {
    const shim_modes *outer = &self->base.outer_modes;
    shim_modes saved = shim_get_modes(), modes = saved, autograd = {.excluded = UINT64_MAX};
    shim_modes_allow_autograd(&autograd);
    modes.included = (modes.included & ~autograd.included) | (outer->included & autograd.included);
    modes.excluded = (modes.excluded & autograd.excluded) | (outer->excluded & ~autograd.excluded);
    /* no_grad inside the function holds for all levels, but that of a custom op's autograd kernel
     * means its own level only. */
    modes.grad = outer->grad && (modes.grad || self->caller_records);
    modes.forward_grad = outer->forward_grad;
    modes.inference = outer->inference;
    shim_set_modes(&modes);
    level *previous = level_switch(self->base.parent);
    bl_value result = work(context);
    level_switch(previous);
    shim_set_modes(&saved);
    return result;
}

static bl_value own_tangent(bl_value tensor) {
    shim_tensor *tangent = NULL;
    if (!shim_tangent(tensor_of(tensor), &tangent))
        return note_failure(fail_from_shim());
    return tangent ? tensor_adopt(tangent) : BL_NONE;
}

bl_value derivative_tangent(derivative_level *self, bl_value tensor) {
    return cell_at(&self->base, tensor) ? unwrap(&self->base, own_tangent(tensor)) : BL_NONE;
}

bool derivative_tracks(derivative_level *self, bl_value tensor) {
    if (!cell_at(&self->base, tensor))
        return false;
    return self->forward ? !is_none(own_tangent(tensor))
                         : shim_requires_grad(tensor_of(tensor)) && shim_get_modes().grad;
}

typedef struct descent {
    derivative_level *level;
    const op_record *op;
    const bl_value *args;
    bool any_ours, constant; /* `constant`: no argument stems from what is differentiated by */
    bool tracked;
} descent;

static bl_value run_one_level_down(void *context) {
    const descent *job = context;
    return dispatch_below(&job->level->base, job->op, job->args);
}

/* A view of a tensor from outside stays outside, so that a write through it is caught. */
static bl_value wrap_result(bl_value leaf, void *context) {
    const descent *job = context;
    bool makes_leaf = job->level->base.type->serves_host && op_is(job->op, DETACHES);
    if (!is_tensor(leaf) || (!job->tracked && !meta_of(leaf).dense) ||
        (!job->any_ours && !makes_leaf && aliases_argument(job->op, job->args, leaf)))
        return leaf;
    bl_value wrapper = wrap(&job->level->base, leaf, false);
    if (cell_of(wrapper))
        cell_of(wrapper)->may_leave = job->constant;
    return wrapper;
}

static descent classify(derivative_level *self, const op_record *op, const bl_value *args) {
    descent job = {self, op, args, .constant = true};
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);) {
        const cell *ours = cell_at(&self->base, walk.tensor);
        job.any_ours |= ours != NULL;
        job.constant &= !ours || ours->may_leave;
    }
    return job;
}

static bl_value run_below(descent *job) {
    const op_record *op = job->op;
    level *base = &job->level->base;
    /* The inner tensor keeps its shape, since a level below may have saved it. */
    bool reshapes =
        op->form == FORM_IN_PLACE_VIEW && op->base->is_view && cell_at(base, job->args[0]);
    job->op = reshapes ? op->base : op;
    bl_value results =
        tree_map(derivative_below(job->level, run_one_level_down, job), wrap_result, job);
    TRY(results);
    if (reshapes)
        return rewrap(job->args[0], cell_of(results));
    TRY(show_written_shapes(base, op, job->args));
    for (tensor_walk walk = walk_tensors(op, job->args); op->written_params && next_tensor(&walk);)
        if (op->params[walk.param].written && cell_at(base, walk.tensor))
            cell_of(walk.tensor)->may_leave &= job->constant;
    return with_written_results(op, job->args, results);
}

static bl_value below_autograd(const op_record *op, const bl_value *args) {
    derivative_level *self = as_derivative(level_current());
    if (!self)
        return fail("%s reached Batchlift's back hook outside a derivative", op->name);
    descent job = classify(self, op, args);
    job.any_ours = job.tracked = true;
    if (!self->pauses_hooks)
        return run_below(&job);
    shim_pause_saved_tensor_hooks(false); /* the levels below decide for themselves */
    bl_value results = run_below(&job);
    shim_pause_saved_tensor_hooks(true);
    return results;
}

/* Hides from this level's autograd whatever another level, or the host, tracks on a tensor. Forward
 * formulas ask every argument for its primal, so there all are hidden. */
static bl_value lift(bl_value leaf, void *context) {
    derivative_level *self = context;
    if (!is_tensor(leaf) || cell_at(&self->base, leaf) ||
        !(meta_of(leaf).dense ? self->forward || shim_concerns_autograd(tensor_of(leaf))
                              : shim_requires_grad(tensor_of(leaf))))
        return leaf;
    bl_value wrapper = wrap(&self->base, leaf, false);
    TRY(wrapper);
    cell_of(wrapper)->may_leave = true;
    shim_share_version(tensor_of(wrapper), tensor_of(leaf));
    return wrapper;
}

/* A custom op's autograd kernel may drop the tangents without a word. */
static bool lost_tangents(const descent *job, bl_value results) {
    if (!job->level->forward || !job->tracked || job->op->builtin || bl_failed(results))
        return false;
    bl_value leaves = bl_tree_leaves(results);
    bool expected = false;
    for (size_t i = 0; i < item_count(leaves); i++) {
        if (derivative_tracks(job->level, items_of(leaves)[i]))
            return false;
        expected |= is_differentiable(items_of(leaves)[i]);
    }
    return expected;
}

/* A saved-tensor hook runs without gradients, and autograd gives what comes back from it this
 * level's history only. An outer derivative would take the saved tensor for a constant. */
static bool hooks_would_lose_history(const descent *job) {
    if (job->level->forward || !shim_has_saved_tensor_hooks())
        return false;
    for (tensor_walk walk = walk_tensors(job->op, job->args); next_tensor(&walk);) {
        bl_value layer = unwrap(&job->level->base, walk.tensor);
        if (job->level->base.outer_modes.grad && requires_grad_anywhere(layer))
            return true;
        for (; cell_of(layer); layer = cell_of(layer)->inner)
            if (as_derivative(cell_of(layer)->owner) && !is_none(own_tangent(layer)))
                return true;
        if (!is_none(own_tangent(layer))) /* of the host's forward mode */
            return true;
    }
    return false;
}

static bl_value call_autograd(const descent *job, const bl_value *lifted) {
    derivative_level *self = job->level;
    bool outer_caller_records = self->caller_records, outer_pauses = self->pauses_hooks;
    bool pauses = hooks_would_lose_history(job) && !shim_pause_saved_tensor_hooks(true);
    self->caller_records = shim_get_modes().grad;
    self->pauses_hooks |= pauses;
    bl_value results = call_libtorch(job->op, lifted, SHIM_ENTER_AUTOGRAD);
    if (pauses)
        shim_pause_saved_tensor_hooks(false);
    self->caller_records = outer_caller_records;
    self->pauses_hooks = outer_pauses;
    return results;
}

static bl_value run_autograd(descent *job) {
    const op_record *op = job->op;
    bl_value lifted[OP_MAX_ARGS] = {0};
    for (int i = 0; i < op->param_count; i++)
        TRY(lifted[i] = op->tensor_params >> i & 1 ? tree_map(job->args[i], lift, job->level)
                                                   : job->args[i]);
    bl_value results = call_autograd(job, lifted);
    if (lost_tangents(job, results))
        return fail("the op has no forward-mode derivative. Use reverse mode, give it a custom "
                    "jvp, or detach its inputs");
    /* The one op whose autograd kernel does not pass it on. */
    if (op->form == FORM_IN_PLACE_VIEW && op_is(op->base, DETACHES) && !bl_failed(results))
        return run_below(job);
    return results;
}

/* Some composites have a batching rule because their kernel reads values, or skips its checks where
 * it cannot. Expanding one here would keep the call from that rule. */
static bl_value run_composite(descent *job) {
    const op_record *op = job->op;
    const batching_rule *rule = batch_rule_of(op);
    bool unreadable = false;
    for (tensor_walk walk = walk_tensors(op, job->args); rule && next_tensor(&walk);) {
        job->tracked = job->tracked || derivative_tracks(job->level, walk.tensor);
        unreadable |= (walk.param > 0 || !op->is_view) && varies_by_example(walk.tensor);
    }
    if (unreadable && !job->tracked && !op->written_params)
        return run_below(job);
    return call_composite(op, job->args);
}

/* A torch::autograd::Function runs under no_grad, and an optimised script on detached tensors. */
static bool hides_from_autograd(derivative_level *self, const op_record *op, const bl_value *args) {
    bool detaches = op_is(op, DETACHES);
    if (detaches && self->forward)
        return true;
    if (self->caller_records || !self->base.outer_modes.grad ||
        (!detaches && shim_get_modes().grad))
        return false;
    bool hides = false;
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);) {
        if (requires_grad_anywhere(unwrap(&self->base, walk.tensor))) {
            hides = true;
            derivative_note_hidden(self, walk.tensor);
        }
    }
    return hides;
}

static bl_value real_zeros(void *like) {
    bl_value model = *(bl_value *)like;
    return bl_zeros(bl_shape(model), bl_dtype_of(model), BL_NONE, bl_device_of(model));
}

/* Some forward formulas write into what they computed from a missing tangent, which libtorch keeps
 * as lazy zeros that refuse writes. */
static bl_value materialise_written(derivative_level *self, const op_record *op,
                                    const bl_value *args) {
    bl_value target = op->form == FORM_IN_PLACE ? args[0] : BL_NONE;
    if (!self->forward || !cell_at(&self->base, target) || !meta_of(target).zero)
        return BL_NONE;
    bl_value zeros = wrap(&self->base, derivative_below(self, real_zeros, &target), false);
    return bl_failed(zeros) ? zeros : rewrap(target, cell_of(zeros));
}

bl_value derivative_run(level *base, const op_record *op, const bl_value *args) {
    derivative_level *self = (derivative_level *)base;
    descent job = classify(self, op, args);
    if (!job.any_ours)
        return run_below(&job);
    if (op_autocasts(op, args)) /* autograd must see the casts, and save what they give */
        return call_libtorch(op, args, SHIM_ENTER_AUTOCAST);
    TRY(materialise_written(self, op, args));
    bl_value by_rule = derivative_by_rule(self, op, args);
    return by_rule.bits == DECLINE.bits ? derivative_by_libtorch(self, op, args) : by_rule;
}

bl_value derivative_by_libtorch(derivative_level *self, const op_record *op, const bl_value *args) {
    level *base = &self->base;
    descent job = classify(self, op, args);
    if (op_is_composite(op) && !(op->traits & SHIM_AUTOGRAD_KERNEL))
        return run_composite(&job);
    int outside = -1;
    for (tensor_walk walk = walk_tensors(op, args); next_tensor(&walk);) {
        job.tracked = job.tracked || derivative_tracks(self, walk.tensor);
        if (op->params[walk.param].written && !cell_at(base, walk.tensor))
            outside = walk.param;
    }
    if (outside >= 0 && job.tracked)
        return fail("cannot write differentiated data into `%s`, which was made outside the "
                    "function. Clone it inside the function, or write a detached tensor",
                    op->params[outside].name);
    if (hides_from_autograd(self, op, args))
        base->hid_from_autograd = true;
    /* Autograd must also see views and writes of constants, which may be tracked later. */
    if (outside >= 0 || !(job.tracked || op->is_view || op->written_params))
        return run_below(&job);
    return run_autograd(&job);
}

bl_value derivative_open_as(const level_type *type, size_t size, derivative_level **opened) {
    level *base;
    TRY(level_open(type, size, &base));
    dispatch_set_below_autograd(below_autograd);
    *opened = (derivative_level *)base;
    (*opened)->forward = type == &forward_type;
    shim_modes modes = shim_get_modes();
    shim_modes_allow_autograd(&modes);
    modes.grad = !type->serves_host || base->outer_modes.grad ||
                 (current_recording() && current_recording()->stops_grad_mode);
    shim_set_modes(&modes);
    return BL_NONE;
}

bl_value derivative_open(bool forward, derivative_level **opened) {
    if (forward && !shim_forward_begin())
        return fail_from_shim();
    bl_value outcome =
        derivative_open_as(forward ? &forward_type : &reverse_type, sizeof **opened, opened);
    if (bl_failed(outcome) && forward)
        shim_forward_end();
    return outcome;
}

bl_value derivative_close(derivative_level *self) {
    bool forward = self->forward;
    for (size_t i = 0; i < MOST_HIDDEN && i < self->hidden_count; i++)
        value_release(self->hidden[i]);
    level_close(&self->base);
    return !forward || shim_forward_end() ? BL_NONE : fail_from_shim();
}

static bl_value detach_leaf(bl_value leaf, void *unused) {
    (void)unused;
    return is_tensor(leaf) ? bl_detach(leaf) : leaf;
}

bl_value bl_stop_gradient(bl_value tree) {
    return value_hold(tree_map(tree, detach_leaf, NULL));
}
