/* Builds steps, and rewrites their loops. */
#include "compile/steps.h"

#include "graph/edit.h"

#include <string.h>

int add_buffer(plan *p, storage where, int dtype, int64_t count) {
    p->failed = p->failed || !grow_array(&p->buffers, p->buffer_count, sizeof *p->buffers);
    if (p->failed)
        return 0;
    p->buffers[p->buffer_count] = (buffer){where, dtype, count, .output = -1};
    return (int)p->buffer_count++;
}

strided add_tensor(plan *p, int dtype, int rank, const int64_t *sizes) {
    strided made = {.rank = rank};
    int64_t count = 1;
    for (int d = rank; d-- > 0;) {
        made.sizes[d] = sizes[d];
        made.strides[d] = count;
        count *= sizes[d];
    }
    made.buffer = add_buffer(p, IN_ARENA, dtype, count);
    return made;
}

step step_over(step_kind kind, const strided *shape) {
    step s = {kind, shape->rank, .written_count = 1};
    memcpy(s.sizes, shape->sizes, sizeof s.sizes);
    return s;
}

int add_operand(step *s, const strided *tensor) {
    operand *added = &s->operands[s->operand_count];
    *added = (operand){tensor->buffer, .offset = tensor->offset};
    for (int d = 0; d < tensor->rank; d++)
        added->strides[s->rank - tensor->rank + d] = tensor->sizes[d] > 1 ? tensor->strides[d] : 0;
    return s->operand_count++;
}

static bool is_number_at(const step *s, int index, float number) {
    return s->program[index].op == OP_CONSTANT && s->program[index].constant == number;
}

int add_instruction(step *s, instruction wanted) {
    if ((wanted.op == OP_MULTIPLY || wanted.op == OP_DIVIDE) && is_number_at(s, wanted.from[1], 1))
        return wanted.from[0];
    if (wanted.op == OP_MULTIPLY && is_number_at(s, wanted.from[0], 1))
        return wanted.from[1];
    for (int i = 0; i < s->length; i++) {
        const instruction *known = &s->program[i];
        if (known->op == wanted.op && memcmp(known->from, wanted.from, sizeof wanted.from) == 0 &&
            known->constant == wanted.constant &&
            !__builtin_signbit(known->constant) == !__builtin_signbit(wanted.constant))
            return i;
    }
    if (s->length == PROGRAM_LENGTH)
        return -1;
    s->program[s->length] = wanted;
    return s->length++;
}

int64_t step_size(const step *s) {
    int64_t size = 1;
    for (int d = 0; d < s->rank; d++)
        size *= s->sizes[d];
    return size;
}

int64_t operand_extent(const step *s, int index) {
    int64_t count = 1;
    for (int d = 0; d < s->rank; d++)
        count *= s->operands[index].strides[d] ? s->sizes[d] : 1;
    return count;
}

bool is_plain_map(const step *s) {
    return s->kind == STEP_MAP && !s->combine;
}

bool is_copy(const plan *p, const step *s) {
    return is_plain_map(s) && s->length == 1 && s->program[0].op == OP_LOAD &&
           p->buffers[s->operands[0].buffer].dtype == p->buffers[s->operands[1].buffer].dtype;
}

static void move_loop(step *to, int place, const step *from, int d) {
    to->sizes[place] = from->sizes[d];
    for (int i = 0; i < from->operand_count; i++)
        to->operands[i].strides[place] = from->operands[i].strides[d];
}

void tidy_loops(step *s, const int64_t *keys) {
    int order[STEP_RANK], count = 0;
    for (int d = s->fixed_rank; d < s->rank; d++) {
        if (s->sizes[d] == 1)
            continue;
        int place = count++;
        for (; place > 0 && keys[order[place - 1]] < keys[d]; place--)
            order[place] = order[place - 1];
        order[place] = d;
    }
    const step old = *s;
    s->rank = s->fixed_rank;
    for (int i = 0; i < count; i++) {
        int d = order[i], last = s->rank - 1;
        bool merges = i > 0;
        for (int k = 0; merges && k < s->operand_count; k++)
            merges = s->operands[k].strides[last] == old.operands[k].strides[d] * old.sizes[d];
        int64_t outer = merges ? s->sizes[last] : 1;
        s->rank += !merges;
        move_loop(s, s->rank - 1, &old, d);
        s->sizes[s->rank - 1] *= outer;
    }
    for (int d = s->rank; d < STEP_RANK; d++)
        for (int k = 0; k < s->operand_count; k++)
            s->operands[k].strides[d] = 0;
}

/* Loop `d` keeps `inner` of its turns, and a new loop repeats those. */
static bool split_loop(step *s, int d, int64_t inner) {
    if (d < s->fixed_rank || s->rank == STEP_RANK || s->sizes[d] % inner != 0)
        return false;
    s->sizes[s->rank] = s->sizes[d] / inner;
    s->sizes[d] = inner;
    for (int i = 0; i < s->operand_count; i++)
        s->operands[i].strides[s->rank] = s->operands[i].strides[d] * inner;
    s->rank++;
    return true;
}

bool follow_operand(step *reader, int index, const step *source, int key, operand *followed) {
    step ordered = *source;
    tidy_loops(&ordered, source->operands[key].strides);
    const int64_t *strides = ordered.operands[key].strides, *sizes = ordered.sizes;
    /* The furthest turn of each of the source's loops that the reader gets to. */
    int64_t reach[STEP_RANK], rest = reader->operands[index].offset;
    for (int i = 0; i < source->operand_count; i++)
        followed[i] = (operand){source->operands[i].buffer, .offset = source->operands[i].offset};
    for (int j = 0; j < ordered.rank; j++) {
        reach[j] = rest / strides[j];
        rest %= strides[j];
        for (int i = 0; i < source->operand_count; i++)
            followed[i].offset += reach[j] * ordered.operands[i].strides[j];
    }
    for (int d = 0; d < reader->rank; d++) {
        int64_t stride = reader->operands[index].strides[d];
        if (stride == 0 || reader->sizes[d] == 1)
            continue;
        int j = 0;
        while (j < ordered.rank && strides[j] > stride)
            j++;
        if (j == ordered.rank || stride % strides[j] != 0)
            return false;
        int64_t pace = stride / strides[j];
        if ((reader->sizes[d] - 1) * pace >= sizes[j] &&
            (sizes[j] % pace != 0 || !split_loop(reader, d, sizes[j] / pace)))
            return false;
        reach[j] += (reader->sizes[d] - 1) * pace;
        if (reach[j] >= sizes[j])
            return false;
        for (int i = 0; i < source->operand_count; i++)
            followed[i].strides[d] = pace * ordered.operands[i].strides[j];
    }
    return true;
}

static int add_load(step *s, const operand *wanted) {
    int i = s->written_count;
    while (i < s->operand_count && memcmp(&s->operands[i], wanted, sizeof *wanted) != 0)
        i++;
    if (i == STEP_OPERANDS)
        return -1;
    s->operands[i] = *wanted;
    s->operand_count += i == s->operand_count;
    return add_instruction(s, (instruction){OP_LOAD, {(uint8_t)i}});
}

/* Adds to `s` what instruction `last` of `from` needs, with its loads reading `operands`, and
 * operand `replaced` standing for instruction `replacement`. Gives the result, or -1. */
static int append_program(step *s, const step *from, int last, const operand *operands,
                          int replaced, int replacement) {
    bool needed[PROGRAM_LENGTH] = {0};
    needed[last] = true;
    for (int i = last; i >= 0; i--)
        for (int a = 0; needed[i] && a < arity_of(from->program[i].op); a++)
            needed[from->program[i].from[a]] = true;
    int places[PROGRAM_LENGTH] = {0};
    for (int i = 0; i <= last; i++) {
        instruction in = from->program[i];
        if (!needed[i])
            continue;
        for (int a = 0; a < arity_of(in.op); a++)
            in.from[a] = (uint8_t)places[in.from[a]];
        places[i] = in.op != OP_LOAD         ? add_instruction(s, in)
                    : in.from[0] == replaced ? replacement
                                             : add_load(s, &operands[in.from[0]]);
        if (places[i] < 0)
            return -1;
    }
    return places[last];
}

void finish_program(step *s, int result) {
    const step old = *s;
    s->length = 0;
    s->operand_count = s->written_count;
    append_program(s, &old, result, old.operands, -1, 0);
}

bool absorb_map(step *reader, int index, const step *source) {
    step split = *reader;
    operand followed[STEP_OPERANDS];
    if (!follow_operand(&split, index, source, 0, followed))
        return false;
    step fused = split;
    fused.length = 0;
    fused.operand_count = fused.written_count;
    int result = append_program(&fused, source, source->length - 1, followed, -1, 0);
    if (result >= 0)
        result = append_program(&fused, &split, split.length - 1, split.operands, index, result);
    if (result < 0)
        return false;
    finish_program(&fused, result);
    *reader = fused;
    return true;
}

/* The one map that makes a temporary, or NULL. */
static const step *sole_writer(const plan *p, int index) {
    const buffer *b = &p->buffers[index];
    const step *s = b->storage == IN_ARENA && b->writers == 1 ? p->steps[b->first] : NULL;
    return s && is_plain_map(s) && step_size(s) == b->count ? s : NULL;
}

static bool see_past_copy(const plan *p, step *s, int index) {
    const step *source = sole_writer(p, s->operands[index].buffer);
    if (source && source->program[source->length - 1].op == OP_CONSTANT && s->kind == STEP_MAP)
        return absorb_map(s, index, source);
    if (!source || !is_copy(p, source))
        return false;
    step split = *s;
    operand followed[STEP_OPERANDS];
    if (!follow_operand(&split, index, source, 0, followed))
        return false;
    *s = split;
    s->operands[index] = followed[1];
    return true;
}

static void see_past_copies(const plan *p, step *s) {
    if (p->failed || s->kind == STEP_CALL)
        return;
    tidy_loops(s, s->operands[0].strides);
    for (int i = s->written_count; i < s->operand_count; i++)
        if (see_past_copy(p, s, i))
            i = s->written_count - 1;
    tidy_loops(s, s->operands[0].strides);
}

strided behind_copies(const plan *p, const strided *tensor) {
    step s = step_over(STEP_PRODUCT, tensor);
    s.fixed_rank = s.rank;
    add_operand(&s, tensor);
    while (!p->failed && see_past_copy(p, &s, 0))
        continue;
    strided found = *tensor;
    found.buffer = s.operands[0].buffer;
    found.offset = s.operands[0].offset;
    memcpy(found.strides, s.operands[0].strides, sizeof found.strides);
    return found;
}

int buffer_at(const step *s, int index, bool *written) {
    if (s->kind != STEP_CALL) {
        *written = index < s->written_count;
        return index < s->operand_count ? s->operands[index].buffer : -1;
    }
    *written = index >= s->call->argument_count;
    return index < s->call->argument_count + s->call->result_count ? s->call->tensors[index].buffer
                                                                   : -1;
}

static void note_accesses(plan *p, int position) {
    bool written;
    for (int i = 0, index; (index = buffer_at(p->steps[position], i, &written)) >= 0; i++) {
        buffer *b = &p->buffers[index];
        b->readers += !written;
        if (written && b->writers++ == 0)
            b->first = position;
        b->last = position;
    }
}

void count_accesses(plan *p) {
    for (size_t i = 0; i < p->buffer_count; i++)
        p->buffers[i].readers = p->buffers[i].writers = 0;
    for (size_t i = 0; i < p->step_count; i++)
        note_accesses(p, (int)i);
}

void free_step(step *s) {
    graph_node *node = s->call ? s->call->node : NULL;
    if (node)
        free_node(node);
    memory_free(s->call);
    memory_free(s->tail);
    memory_free(s);
}

static void append(plan *p, const step *s) {
    step *kept = !p->failed && grow_array(&p->steps, p->step_count, sizeof *p->steps)
                     ? memory_new(1, sizeof *kept)
                     : NULL;
    p->failed = !kept;
    if (kept) {
        *kept = *s;
        p->steps[p->step_count++] = kept;
        note_accesses(p, (int)p->step_count - 1);
    }
}

void add_step(plan *p, step *s) {
    see_past_copies(p, s);
    append(p, s);
}

void add_copy(plan *p, const strided *to, const strided *from) {
    step s = step_over(STEP_MAP, to);
    add_operand(&s, to);
    add_instruction(&s, (instruction){OP_LOAD, {(uint8_t)add_operand(&s, from)}});
    if (step_size(&s) > 0)
        add_step(p, &s);
}

/* Lays result `index` out in the order of `keys`. Gives the copy that makes the result as it was.
 */
static step lay_out_result(plan *p, step *s, int index, const int64_t *keys, unsigned repeated) {
    operand *result = &s->operands[index], *moved;
    step copy = {STEP_MAP, s->rank, .operand_count = 2, .written_count = 1, .length = 1};
    copy.program[0] = (instruction){OP_LOAD, {1}};
    copy.operands[0] = *result;
    moved = &copy.operands[1];
    int64_t count = 1;
    for (int d = 0; d < s->rank; d++) {
        copy.sizes[d] = result->strides[d] ? s->sizes[d] : 1;
        if (!result->strides[d] || repeated >> d & 1)
            continue;
        count *= s->sizes[d];
        moved->strides[d] = 1;
        for (int e = 0; e < s->rank; e++)
            if (result->strides[e] && !(repeated >> e & 1) &&
                (keys[e] != keys[d] ? keys[e] < keys[d] : result->strides[e] < result->strides[d]))
                moved->strides[d] *= s->sizes[e];
    }
    if (memcmp(moved->strides, result->strides, sizeof moved->strides) == 0)
        return (step){0};
    moved->buffer = add_buffer(p, IN_ARENA, p->buffers[result->buffer].dtype, count);
    *result = *moved;
    return copy;
}

/* An input that a map reads many times over is worth a copy in the order of the map's result. */
static void straighten_input(plan *p, step *s, int index) {
    enum { MANY = 8 };
    operand *input = &s->operands[index];
    int innermost = 0;
    while (innermost < s->rank && s->operands[0].strides[innermost] != 1)
        innermost++;
    if (innermost == s->rank || input->strides[innermost] <= 1 ||
        operand_extent(s, index) * MANY > operand_extent(s, 0))
        return;
    step copy = {STEP_MAP, s->rank, .operand_count = 2, .written_count = 1, .length = 1};
    copy.program[0] = (instruction){OP_LOAD, {1}};
    copy.operands[1] = *input;
    *input = (operand){
        add_buffer(p, IN_ARENA, p->buffers[input->buffer].dtype, operand_extent(s, index))};
    int64_t count = 1;
    for (int d = s->rank; d-- > 0; count *= copy.sizes[d]) {
        copy.sizes[d] = copy.operands[1].strides[d] ? s->sizes[d] : 1;
        input->strides[d] = copy.operands[1].strides[d] ? count : 0;
    }
    copy.operands[0] = *input;
    append(p, &copy);
}

void add_defining_step(plan *p, step *s) {
    see_past_copies(p, s);
    if (p->failed)
        return;
    int64_t keys[STEP_RANK] = {0};
    choose_layout(p, s, keys);
    /* A map along which no input varies is computed once. */
    unsigned repeated = s->kind == STEP_MAP ? (1U << s->rank) - 1 : 0;
    for (int d = 0; d < s->rank; d++)
        for (int i = 0; i < s->operand_count; i++)
            if ((s->operands[i].strides[d] == 0) == (i == 0))
                repeated &= ~(1U << d);
    step copies[2];
    for (int i = 0; i < s->written_count; i++)
        copies[i] = lay_out_result(p, s, i, keys, repeated);
    for (int d = 0; d < s->rank; d++)
        s->sizes[d] = repeated >> d & 1 ? 1 : s->sizes[d];
    tidy_loops(s, s->operands[0].strides);
    for (int i = 1; is_plain_map(s) && i < s->operand_count; i++)
        straighten_input(p, s, i);
    append(p, s);
    for (int i = 0; i < s->written_count; i++)
        if (copies[i].length)
            append(p, &copies[i]);
}
