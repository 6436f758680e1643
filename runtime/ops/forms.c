/* Finds the functional op behind an in-place, out=, _copy or _foreach one, by name and schema. */
#include "ops/catalog.h"

#include <stdio.h>
#include <string.h>

enum { NAME_SIZE = 160 };

static bool is_out(const op_param *param) {
    return param->written && param->keyword_only;
}

static bool same_type(const op_param *a, const op_param *b) {
    return a->type == b->type && a->list == b->list && a->optional == b->optional;
}

int op_input_count(const op_record *op) {
    int count = 0;
    while (count < op->param_count && !is_out(&op->params[count]))
        count++;
    return count;
}

int op_base_param(const op_record *op, const op_record *base, int index) {
    return op_input_count(op) == base->param_count ? index
                                                   : op_param_index(base, op->params[index].name);
}

/* How well `base` takes the inputs of `op`; 0 if it cannot. */
static int likeness(const op_record *op, const op_record *base) {
    int inputs = op_input_count(op), outs = op->param_count - inputs, score = 100;
    if (base->written_params || (outs ? base->result_count != outs : base->result_count == 0))
        return 0;
    uint64_t matched = 0;
    for (int i = 0; i < inputs; i++) {
        int j = op_base_param(op, base, i);
        if (j < 0 || !same_type(&op->params[i], &base->params[j]))
            return 0;
        matched |= (uint64_t)1 << j;
        score -= strcmp(op->params[i].name, base->params[j].name) != 0 ? 8 : 0;
    }
    /* A factory has options, such as the dtype, that its out= form takes from the tensor. */
    for (int j = 0; j < base->param_count; j++) {
        if (!(matched >> j & 1) && !(outs && base->params[j].optional))
            return 0;
        score -= !(matched >> j & 1);
    }
    return score > 1 ? score : 1;
}

/* How well `base` takes one item from each list of the _foreach op `op`. */
static int item_likeness(const op_record *op, const op_record *base) {
    if (op_input_count(base) != base->param_count || base->param_count < op->param_count)
        return 0;
    for (int i = 0; i < base->param_count; i++) {
        const op_param *param = &base->params[i];
        if (i < op->param_count ? param->list || param->type != op->params[i].type
                                : is_default(param->default_value))
            return 0;
    }
    return 100 - base->param_count;
}

static bool adopt_base(op_record *op, op_form form, const char *stem) {
    int best = 0;
    for (const op_record *base = op_overloads(stem); base; base = base->next_overload) {
        int score = form == FORM_FOREACH ? item_likeness(op, base) : likeness(op, base);
        if (score > best) {
            best = score;
            op->form = form;
            op->base = base;
        }
    }
    return best > 0;
}

static void adopt_functional(op_record *op, op_form form, const char *stem) {
    char longer[2 * NAME_SIZE];
    snprintf(longer, sizeof longer, "%s_functional", stem);
    if (!adopt_base(op, form, longer))
        adopt_base(op, form, stem);
}

void find_form(op_record *op) {
    char stem[NAME_SIZE];
    int length = (int)strlen(op->stem);
    op->is_foreach = strncmp(op->stem, "_foreach_", strlen("_foreach_")) == 0;
    if (op_input_count(op) < op->param_count) {
        /* An op that also writes to one of its inputs has no plain functional form. */
        if (!(op->written_params & (((uint64_t)1 << op_input_count(op)) - 1)))
            adopt_functional(op, FORM_OUT, op->stem);
    } else if (op->is_foreach) {
        adopt_base(op, FORM_FOREACH, op->stem + strlen("_foreach_"));
    } else if (op->traits & SHIM_VIEW_COPY) {
        snprintf(stem, sizeof stem, "%.*s", length - (int)strlen("_copy"), op->stem);
        adopt_base(op, FORM_VIEW_COPY, stem);
    } else if (op->written_params & 1 && op->stem[length - 1] == '_') {
        if (strncmp(op->stem, "__i", 3) == 0) /* __iand__ */
            snprintf(stem, sizeof stem, "__%s", op->stem + 3);
        else
            snprintf(stem, sizeof stem, "%.*s", length - 1, op->stem);
        adopt_functional(op, op->traits & SHIM_IN_PLACE_VIEW ? FORM_IN_PLACE_VIEW : FORM_IN_PLACE,
                         stem);
    }
}
