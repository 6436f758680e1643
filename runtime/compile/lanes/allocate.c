/* Finishes a draft: drops what no store needs, fuses products into sums, and gives out registers.
 */
#include "compile/lanes/code.h"

#include "aten/direct.h"
#include "graph/edit.h"

#include <string.h>

/* Longer registers spread the cost of an instruction, while all of them fit in the nearest cache.
 */
enum { CACHED_BYTES = 24 << 10, LEAST_TILES_A_THREAD = 2 };

static void free_program(void *payload) {
    lane_program *self = payload;
    for (size_t i = 0; i < self->tensor_count; i++) {
        value_release(self->tensors[i].ref);
        value_release(self->tensors[i].strides);
    }
    memory_free((void *)self->code.instructions);
    memory_free((void *)self->code.constants);
    memory_free(self->ports);
    memory_free(self->tensors);
    memory_free(self);
}

lane_program *lane_program_of(bl_value object) {
    return object_payload(object, free_program);
}

/* Up to this many splats keep their registers from tile to tile. */
enum { MOST_PINNED = 32 };

static bool is_effect(int op) {
    return op == OP_STORE || op == OP_CHECK;
}

typedef struct note {
    draft_instruction in;
    int32_t uses, location;
    scalar next_store; /* the stores of a result follow it at once; 0 ends the list */
    bool is_placed, is_pinned;
} note;

typedef struct allocator {
    const draft *d;
    lane_program *program;
    note *notes;
    lane_instruction *instructions;
    int32_t *free_registers; /* of the part at hand */
    size_t free_count, *register_count;
    size_t *tensor_numbers; /* by a value's id, each plus 1 */
    double *constants;
    int32_t constant_count;
} allocator;

static void count_uses(allocator *self) {
    for (size_t i = self->d->length; i-- > 0;) {
        note *at = &self->notes[i];
        at->in = self->d->instructions[i];
        for (int k = 0; (at->uses > 0 || is_effect(at->in.op)) && k < lane_arity(at->in.op); k++)
            self->notes[at->in.from[k]].uses++;
        if (is_effect(at->in.op)) {
            at->next_store = self->notes[at->in.from[0]].next_store;
            self->notes[at->in.from[0]].next_store = (scalar)i;
        }
    }
}

static void fuse_product(allocator *self, note *sum) {
    for (int k = 2; k-- > 0 && (sum->in.op == OP_ADD || sum->in.op == OP_SUBTRACT);) {
        note *product = &self->notes[sum->in.from[k]];
        if (product->in.op != OP_MULTIPLY || product->uses != 1)
            continue;
        int op = sum->in.op == OP_ADD ? OP_MULTIPLY_ADD
                 : k                  ? OP_SUBTRACT_PRODUCT
                                      : OP_MULTIPLY_SUBTRACT;
        sum->in = (draft_instruction){
            op, {product->in.from[0], product->in.from[1], sum->in.from[!k]}, sum->in.is_uniform};
        product->uses = 0;
    }
}

static bool add_tensor(allocator *self, const graph_value *value, bool is_output) {
    lane_program *p = self->program;
    if (self->tensor_numbers[value->id])
        return true;
    shim_meta meta = value_meta(value);
    dims strides = dense_strides(&meta);
    if (!is_output)
        memcpy(strides.at, value->strides, (size_t)meta.rank * sizeof *strides.at);
    bl_value tuple = dims_value(&strides);
    if (bl_failed(tuple) || !grow_array(&p->tensors, p->tensor_count, sizeof *p->tensors))
        return false;
    p->tensors[p->tensor_count++] =
        (struct lane_tensor){value_retain(value->ref), value_retain(tuple)};
    self->tensor_numbers[value->id] = p->tensor_count;
    return true;
}

static int32_t add_port(allocator *self, size_t index, bool loads) {
    const lane_place *place = &self->d->places[index];
    const int64_t *axes = self->d->axes;
    struct lane_port *port = &self->program->ports[self->program->port_count];
    *port = (struct lane_port){self->tensor_numbers[place->value->id] - 1, place->offset};
    memcpy(port->strides, place->strides, sizeof port->strides);
    port->is_packed = loads && is_floating(place->value->ref) && axes[1] > 1 &&
                      place->strides[0] == 0 && place->strides[1] == 0 && place->strides[2] > 1;
    return (int32_t)self->program->port_count++;
}

/* For a lane of float32. */
static double nanoseconds_of(const allocator *self, const lane_instruction *in) {
    if (in->op != OP_LOAD && in->op != OP_STORE)
        return 0.06;
    const struct lane_port *port = &self->program->ports[in->op == OP_LOAD ? in->from[0] : in->to];
    bool lies_together = port->is_packed || port->strides[LANE_AXES - 1] <= 1;
    return lies_together && is_floating(self->program->tensors[port->tensor].ref) ? 0.1 : 0.6;
}

static void place(allocator *self, scalar index) {
    note *at = &self->notes[index];
    lane_code *code = &self->program->code;
    lane_instruction made = {at->in.op};
    int arity = lane_arity(made.op);
    for (int k = 0; k < arity; k++) /* a load, a constant or a splat waits for its first use */
        if (!self->notes[at->in.from[k]].is_placed)
            place(self, at->in.from[k]);
    for (int k = 0; k < arity; k++) {
        note *source = &self->notes[at->in.from[k]];
        made.from[k] = source->location;
        if (--source->uses == 0 && !source->is_pinned && made.op != OP_SPLAT)
            self->free_registers[self->free_count++] = source->location;
    }
    if (is_effect(made.op))
        made.to = made.op == OP_STORE ? add_port(self, at->in.place, false) : 0;
    else
        made.to = at->location = self->free_count ? self->free_registers[--self->free_count]
                                                  : (int32_t)(*self->register_count)++;
    if (made.op == OP_LOAD)
        made.from[0] = add_port(self, at->in.place, true);
    if (made.op == OP_CONSTANT)
        self->constants[made.from[0] = self->constant_count++] = at->in.constant;
    at->is_placed = true;
    self->program->nanoseconds +=
        at->in.is_uniform || at->is_pinned ? 0 : nanoseconds_of(self, &made);
    self->instructions[code->length++] = made;
}

static void place_part(allocator *self, bool is_uniform) {
    for (size_t i = 0; i < self->d->length; i++) {
        const note *at = &self->notes[i];
        if (at->in.is_uniform != is_uniform || is_effect(at->in.op))
            continue;
        bool waits = !is_uniform && (at->in.op == OP_LOAD || at->in.op == OP_SPLAT);
        if (at->uses > 0 && !at->is_placed && !waits)
            place(self, (scalar)i);
        for (scalar store = at->next_store; store; store = self->notes[store].next_store)
            place(self, store);
    }
}

static void place_all(allocator *self) {
    lane_code *code = &self->program->code;
    self->register_count = &code->uniform_count;
    place_part(self, true);
    code->uniform_end = code->length;
    self->register_count = &code->register_count;
    self->free_count = 0;
    size_t splat_count = 0;
    for (size_t i = 0; i < self->d->length; i++)
        splat_count += self->notes[i].uses > 0 && self->notes[i].in.op == OP_SPLAT;
    for (size_t i = 0; i < self->d->length && splat_count <= MOST_PINNED; i++) {
        self->notes[i].is_pinned = self->notes[i].uses > 0 && self->notes[i].in.op == OP_SPLAT;
        if (self->notes[i].is_pinned)
            place(self, (scalar)i);
    }
    code->setup_end = code->length;
    place_part(self, false);
}

static void choose_tile(lane_program *p) {
    lane_code *code = &p->code;
    int64_t lanes = code->axes[0] * code->axes[1] * code->axes[2];
    code->blocks = MOST_LANE_BLOCKS;
    while (code->blocks > 1 &&
           (code->register_count * (size_t)code->blocks * LANE_BLOCK_BYTES > CACHED_BYTES ||
            lanes < lanes_in_tile(code) * LEAST_TILES_A_THREAD * shim_thread_count()))
        code->blocks /= 2;
    p->nanoseconds *= (double)lanes * (code->is_double ? 2 : 1);
}

bl_value lane_program_new(const draft *d, const graph *g, bl_value outputs, const kernels *set) {
    lane_program *p = d->failed ? NULL : memory_new(1, sizeof *p);
    bl_value object = p ? object_new(p, free_program) : OUT_OF_MEMORY;
    TRY(object);
    allocator self = {d,
                      p,
                      scratch(d->length, sizeof *self.notes),
                      memory_new(d->length + 1, sizeof *self.instructions),
                      scratch(d->length, sizeof *self.free_registers),
                      .tensor_numbers = scratch(g->value_count, sizeof *self.tensor_numbers)};
    *p = (lane_program){
        {d->is_double, {d->axes[0], d->axes[1], d->axes[2]}, .instructions = self.instructions},
        set,
        memory_new(d->place_count + 1, sizeof *p->ports)};
    if (!self.notes || !self.instructions || !self.free_registers || !self.tensor_numbers ||
        !p->ports)
        return OUT_OF_MEMORY;
    count_uses(&self);
    bool fits = true;
    size_t constant_count = 0;
    for (size_t i = 0; i < d->length; i++) {
        constant_count += d->instructions[i].op == OP_CONSTANT;
        if (self.notes[i].uses > 0)
            fuse_product(&self, &self.notes[i]);
        if (self.notes[i].uses > 0 && self.notes[i].in.op == OP_LOAD)
            fits = fits && add_tensor(&self, d->places[self.notes[i].in.place].value, false);
    }
    p->input_count = p->tensor_count;
    for (size_t i = 0; i < item_count(outputs); i++)
        fits = fits && add_tensor(&self, graph_value_of(g, items_of(outputs)[i]), true);
    p->code.constants = self.constants = memory_new(constant_count + 1, sizeof *self.constants);
    if (!fits || !self.constants)
        return OUT_OF_MEMORY;
    place_all(&self);
    choose_tile(p);
    return object;
}
