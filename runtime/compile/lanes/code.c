#include "compile/lanes/code.h"

#include "value/op_id.h"

#include <string.h>

/* A load or a splat that is older than this many instructions is made again, to free its register
 * meanwhile.
 */
enum { LOAD_LIFETIME = 1024 };

static uint64_t hash_of(const draft *d, const draft_instruction *in) {
    uint64_t hash = hash_word((uint64_t)in->op << 32 | (uint32_t)in->from[0],
                              (uint64_t)in->from[1] << 32 | (uint32_t)in->from[2]),
             word;
    if (in->op == OP_LOAD)
        return hash_word(d->places[in->place].value->id, (uint64_t)d->places[in->place].offset);
    memcpy(&word, &in->constant, sizeof word);
    return hash_word(hash, word);
}

static bool are_equal(const draft *d, const draft_instruction *a, const draft_instruction *b) {
    if (a->op == OP_LOAD && b->op == OP_LOAD)
        return memcmp(&d->places[a->place], &d->places[b->place], sizeof(lane_place)) == 0;
    return a->op == b->op && memcmp(a->from, b->from, sizeof a->from) == 0 && a->place == b->place;
}

static scalar *entry_for(const draft *d, const draft_instruction *in) {
    for (size_t i = hash_of(d, in);; i++) {
        scalar *entry = &d->table[i & (d->table_room - 1)];
        if (!*entry || are_equal(d, &d->instructions[*entry - 1], in))
            return entry;
    }
}

static bool make_room(draft *d) {
    d->failed = d->failed || !grow_array(&d->instructions, d->length, sizeof *d->instructions) ||
                !grow_array(&d->places, d->place_count, sizeof *d->places);
    if (d->failed || 2 * d->length < d->table_room)
        return !d->failed;
    memory_free(d->table);
    d->table_room = d->table_room ? 4 * d->table_room : 256;
    d->table = memory_new(d->table_room, sizeof *d->table);
    d->failed = !d->table;
    for (size_t i = 0; d->table && i < d->length; i++)
        *entry_for(d, &d->instructions[i]) = (scalar)i + 1;
    return !d->failed;
}

/* There must be room for it. */
static scalar add(draft *d, draft_instruction in) {
    scalar *entry = entry_for(d, &in);
    bool can_age = !in.is_uniform && (in.op == OP_LOAD || in.op == OP_SPLAT);
    if (*entry && (!can_age || d->length - (size_t)*entry < LOAD_LIFETIME))
        return *entry - 1;
    d->place_count += in.op == OP_LOAD || in.op == OP_STORE;
    d->instructions[d->length++] = in;
    return (*entry = (scalar)d->length) - 1;
}

scalar draft_constant(draft *d, double value) {
    return make_room(d)
               ? add(d, (draft_instruction){OP_CONSTANT, .is_uniform = true,
                                            .constant = d->is_double ? value : (float)value})
               : 0;
}

static bool is_one_place(const lane_place *place) {
    return !place->strides[0] && !place->strides[1] && !place->strides[2];
}

static bool is_uniform(const draft *d, scalar x) {
    return d->failed || d->instructions[x].is_uniform;
}

static scalar in_each_lane(draft *d, scalar x) {
    return is_uniform(d, x) && make_room(d) ? add(d, (draft_instruction){OP_SPLAT, {x}}) : x;
}

scalar draft_load(draft *d, const lane_place *place) {
    if (!make_room(d))
        return 0;
    d->places[d->place_count] = *place;
    return add(d, (draft_instruction){OP_LOAD, .is_uniform = is_one_place(place),
                                      .place = d->place_count});
}

void draft_store(draft *d, const lane_place *place, scalar value) {
    value = is_one_place(place) ? value : in_each_lane(d, value);
    if (!make_room(d))
        return;
    d->places[d->place_count] = *place;
    add(d, (draft_instruction){OP_STORE, {value}, is_uniform(d, value), .place = d->place_count});
}

void draft_check(draft *d, scalar failure) {
    if (make_room(d))
        add(d, (draft_instruction){OP_CHECK, {failure}, is_uniform(d, failure)});
}

static bool is_constant(const draft *d, scalar x) {
    return d->instructions[x].op == OP_CONSTANT;
}

static bool equals(const draft *d, scalar x, double value) {
    return is_constant(d, x) && d->instructions[x].constant == value;
}

/* A shorter way to the same number, or -1. Only the sign of a zero may differ. */
static scalar simplified(draft *d, int op, scalar a, scalar b, scalar c) {
    const draft_instruction left = d->instructions[a], right = d->instructions[b];
    bool are_constant = is_constant(d, a) && is_constant(d, b);
    switch (op) {
    case OP_NEGATE:
        return is_constant(d, a)      ? draft_constant(d, -left.constant)
               : left.op == OP_NEGATE ? left.from[0]
                                      : -1;
    case OP_ADD:
        if (right.op == OP_NEGATE || left.op == OP_NEGATE)
            return right.op == OP_NEGATE ? draft_apply(d, OP_SUBTRACT, a, right.from[0], 0)
                                         : draft_apply(d, OP_SUBTRACT, b, left.from[0], 0);
        return are_constant      ? draft_constant(d, left.constant + right.constant)
               : equals(d, a, 0) ? b
               : equals(d, b, 0) ? a
                                 : -1;
    case OP_SUBTRACT:
        return right.op == OP_NEGATE ? draft_apply(d, OP_ADD, a, right.from[0], 0)
               : equals(d, b, 0)     ? a
                                     : -1;
    case OP_MULTIPLY:
        if (right.op == OP_NEGATE || left.op == OP_NEGATE) /* outside, a sum can take the sign in */
            return draft_apply(d, OP_NEGATE,
                               right.op == OP_NEGATE ? draft_apply(d, op, a, right.from[0], 0)
                                                     : draft_apply(d, op, left.from[0], b, 0),
                               0, 0);
        return are_constant      ? draft_constant(d, left.constant * right.constant)
               : equals(d, a, 1) ? b
               : equals(d, b, 1) ? a
                                 : -1;
    case OP_DIVIDE:
        return are_constant      ? draft_constant(d, left.constant / right.constant)
               : equals(d, b, 1) ? a
                                 : -1;
    case OP_WHERE:
        return is_constant(d, a) ? (left.constant != 0 ? b : c) : b == c ? b : -1;
    default:
        return -1;
    }
}

scalar draft_apply(draft *d, int op, scalar a, scalar b, scalar c) {
    scalar shorter = d->failed ? 0 : simplified(d, op, a, b, c);
    if (shorter >= 0)
        return shorter;
    bool swaps = (op == OP_ADD || op == OP_MULTIPLY) && a > b;
    draft_instruction in = {op, {swaps ? b : a, swaps ? a : b, c}, true};
    for (int k = 0; k < lane_arity(op); k++)
        in.is_uniform &= is_uniform(d, in.from[k]);
    for (int k = 0; !in.is_uniform && k < lane_arity(op); k++)
        in.from[k] = in_each_lane(d, in.from[k]);
    return make_room(d) ? add(d, in) : 0;
}

void draft_free(draft *d) {
    memory_free(d->instructions);
    memory_free(d->places);
    memory_free(d->table);
    *d = (draft){0};
}
