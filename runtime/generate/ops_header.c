/* Writes <batchlift/ops.h> from the schemas of the linked libtorch. */
#include "aten/shim.h"
#include "value/op_id.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_OPS = 8192, MOST_PARAMS = 32, NAME_SIZE = 128, SCHEMA_SIZE = 1024 };

typedef struct overload {
    char stem[NAME_SIZE], name[NAME_SIZE], schema[SCHEMA_SIZE];
    int least, most, inputs; /* `inputs` leaves out the out= parameters */
    const char *converters[MOST_PARAMS];
} overload;

static overload ops[MOST_OPS];
static size_t op_count;

static const char preamble[] =
    "/* Every ATen op as a C macro, generated from libtorch's schemas.\n"
    " *\n"
    " * bl_add_Tensor is the overload add.Tensor; bl_add picks the overload that fits its\n"
    " * arguments. Each argument is a value, or a C number or string of a type that the schema\n"
    " * allows. See bl_op in function.h for how arguments are passed. */\n"
    "#ifndef BATCHLIFT_OPS_H\n#define BATCHLIFT_OPS_H\n\n"
    "#include <batchlift/function.h>\n#include <batchlift/tensor.h>\n\n"
    "#define BL_OP_(id, least, most, count, ...) BL_MARKED_(bl_call(BL_CONSTANT_(id), \\\n"
    "    BL_ARITY_(count, least, most), (const bl_value[]){__VA_ARGS__}))\n";

static const char *converter_for(const shim_param *param) {
    if (param->list)
        return param->type == SHIM_INT ? "BL_INTEGER_" : "BL_VALUE_";
    switch (param->type) {
    case SHIM_BOOL:
    case SHIM_INT:
        return "BL_INTEGER_";
    case SHIM_TENSOR:
    case SHIM_FLOAT:
    case SHIM_SCALAR:
        return "BL_NUMBER_";
    case SHIM_STRING:
    case SHIM_LAYOUT:
    case SHIM_MEMORY_FORMAT:
    case SHIM_DEVICE:
        return "BL_TEXT_";
    default:
        return "BL_VALUE_";
    }
}

static bool collect(const shim_op *op, void *complete) {
    shim_op_info info;
    *(bool *)complete =
        op_count < MOST_OPS && shim_op_describe(op, &info) && info.param_count <= MOST_PARAMS;
    if (!*(bool *)complete)
        return false;
    overload *next = &ops[op_count++];
    snprintf(next->stem, NAME_SIZE, "%s", info.name + strlen("aten::"));
    snprintf(next->name, NAME_SIZE, "%s", info.overload);
    snprintf(next->schema, SCHEMA_SIZE, "%s", info.schema + strlen("aten::"));
    next->most = info.param_count;
    for (int i = 0; i < info.param_count; i++) {
        shim_param param;
        shim_op_param(op, i, false, &param);
        next->converters[i] = converter_for(&param);
        if (!param.has_default && !param.optional)
            next->least = i + 1;
        if (next->inputs == i && !(param.written && param.keyword_only))
            next->inputs++;
    }
    return true;
}

static int by_name(const void *left, const void *right) {
    const overload *a = left, *b = right;
    int order = strcmp(a->stem, b->stem);
    return order ? order : strcmp(a->name, b->name);
}

static bool is_stem(const char *name) {
    for (size_t i = 0; i < op_count; i++)
        if (strcmp(ops[i].stem, name) == 0)
            return true;
    return false;
}

static void write_macro(FILE *out, const char *name, uint64_t id, const overload *signature) {
    if (signature->most == 0) {
        fprintf(out, "#define bl_%s() bl_call(BL_CONSTANT_(0x%" PRIx64 "U), 0, NULL)\n", name, id);
        return;
    }
    /* Zeros fill the places of arguments that were left out; bl_call never reads them. */
    fprintf(out, "#define bl_%s(...) BL_OP_%s_(BL_COUNT_(__VA_ARGS__), __VA_ARGS__", name, name);
    for (int i = signature->least; i <= signature->most; i++)
        fputs(", BL_DEFAULT", out);
    fprintf(out, ")\n#define BL_OP_%s_(count", name);
    for (int i = 0; i < signature->most; i++)
        fprintf(out, ", a%d", i);
    fprintf(out, ", ...) BL_OP_(0x%" PRIx64 "U, %d, %d, count", id, signature->least,
            signature->most);
    for (int i = 0; i < signature->most; i++)
        fprintf(out, ", %s(a%d)", signature->converters[i], i);
    fputs(")\n", out);
}

/* Writes the overloads from `first` that share its stem, and returns how many they are. */
static size_t write_stem(FILE *out, const overload *first) {
    overload any = *first;
    const overload *op = first;
    fputs("\n", out);
    for (; op < ops + op_count && strcmp(op->stem, first->stem) == 0; op++) {
        char name[3 * NAME_SIZE];
        snprintf(name, sizeof name, "%s_%s", op->stem, *op->name ? op->name : "default");
        fprintf(out, "/* %s */\n", op->schema);
        if (is_stem(name)) /* scatter.reduce gives way to scatter_reduce */
            snprintf(name, sizeof name, "%s_%s_overload", op->stem, op->name);
        write_macro(out, name, op_id(op->stem, op->name), op);
        for (int i = 0; i < op->most; i++)
            any.converters[i] = i >= any.most || any.converters[i] == op->converters[i]
                                    ? op->converters[i]
                                    : "BL_ANY_";
        any.least = op->least < any.least ? op->least : any.least;
        any.most = op->most > any.most ? op->most : any.most;
        any.inputs = op->inputs > any.inputs ? op->inputs : any.inputs;
    }
    /* Only a single overload takes its out= arguments by position. */
    if (op > first + 1 && any.inputs >= any.least)
        any.most = any.inputs;
    /* tensor.h has plain C functions of these two names. */
    if (strcmp(first->stem, "size") != 0 && strcmp(first->stem, "numel") != 0)
        write_macro(out, first->stem, op_id(first->stem, NULL), &any);
    return (size_t)(op - first);
}

int main(int argc, char **argv) {
    bool complete = false;
    if (argc != 2 || !shim_each_op("aten::", collect, &complete) || !complete) {
        fputs("usage: write-ops-header FILE, linked to a supported libtorch\n", stderr);
        return 1;
    }
    qsort(ops, op_count, sizeof ops[0], by_name);
    FILE *out = fopen(argv[1], "w");
    if (!out) {
        perror(argv[1]);
        return 1;
    }
    fputs(preamble, out);
    for (size_t i = 0; i < op_count;)
        i += write_stem(out, &ops[i]);
    fputs("\n#endif\n", out);
    bool failed = ferror(out);
    return fclose(out) != 0 || failed;
}
