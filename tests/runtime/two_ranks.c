/* The MPI library, run on two ranks. collectives.c has the cases that need no MPI. */
#include "digits.h"

#include <batchlift/mpi.h>
#include <stdio.h>
#include <string.h>

static int rank, failures;

static void expect(bool holds, const char *what, bl_value found) {
    if (holds)
        return;
    fprintf(stderr, "rank %d: %s: got %.500s\n", rank, what, bl_as_string(bl_repr(found)));
    failures++;
}

static void expect_close(const char *what, bl_value found, bl_value expected) {
    bl_value left = bl_tree_leaves(found), right = bl_tree_leaves(expected);
    bool close = !bl_failed(found) && !bl_failed(expected) && bl_len(left) == bl_len(right);
    for (size_t i = 0; close && i < bl_len(left); i++)
        close = bl_same(bl_shape(bl_at(left, i)), bl_shape(bl_at(right, i))) &&
                bl_as_int(bl_allclose(bl_at(left, i), bl_at(right, i), 1e-4, 1e-5));
    expect(close, what, found);
}

static void expect_error(const char *text, bl_value found) {
    expect(strstr(bl_message(found), text) != NULL, text, found);
}

/* Rank 0 has the examples before `cut`. */
static bl_value shard(bl_value batch, int64_t cut) {
    return rank == 0 ? bl_slice(batch, 0, 0, cut) : bl_slice(batch, 0, cut);
}

static bl_value across(bl_value f, bl_value args) {
    return bl_mpi_apply(MPI_COMM_WORLD, "batch", f, args);
}

static bl_value mix(bl_value args, void *context) {
    (void)context;
    bl_value x = bl_at(args, 0), index = bl_axis_index("batch");
    bl_value others = bl_mv(bl_all_gather(x, "batch"), bl_sub(x, bl_axis_max(x, "batch")));
    return bl_add(bl_sum(bl_sin(others)), bl_mul(bl_sum(x), bl_axis_sum(index, "batch")));
}

static void check_results(const char *path) {
    bl_value data = digits_load(path), params = digits_new_params(),
             xs = bl_randn(BL_TUPLE(101, 2), BL_FLOAT64);
    bl_value images = bl_narrow(bl_at(data, 0), 0, 0, 101),
             labels = bl_narrow(bl_at(data, 1), 0, 0, 101);
    bl_value alone = BL_CALL(bl_clipped_grad(bl_fn(digits_loss, NULL), 1), params, images, labels);
    bl_value clipped = bl_clipped_grad(bl_fn(digits_loss, NULL), 1, .axis_name = "batch");
    bl_value squares = bl_grad_squares(bl_fn(digits_loss, NULL), .axis_name = "batch");
    bl_value mixed = bl_vmap(bl_grad(bl_fn(mix, NULL)), .axis_name = "batch");
    static const int64_t cuts[] = {0, 3, 50, 101};
    for (size_t i = 0; i < sizeof cuts / sizeof *cuts; i++) {
        int64_t cut = cuts[i];
        expect_close("the clipped sum",
                     across(clipped, BL_TUPLE(params, shard(images, cut), shard(labels, cut))),
                     BL_TUPLE(bl_at(alone, 0), shard(bl_at(alone, 1), cut)));
        expect_close("the sum of squares",
                     across(squares, BL_TUPLE(params, shard(images, cut), shard(labels, cut))),
                     BL_CALL(bl_grad_squares(bl_fn(digits_loss, NULL)), params, images, labels));
        expect_close("gradients through collectives", across(mixed, BL_TUPLE(shard(xs, cut))),
                     shard(BL_CALL(mixed, xs), cut));
    }
    bl_value wrong = rank == 1 ? bl_add(labels, 10) : labels;
    expect_error(rank == 0 ? "rank 1 failed" : "cross_entropy",
                 across(clipped, BL_TUPLE(params, images, wrong)));
    expect_error("no shard", across(clipped, rank == 0 ? bl_error("no shard")
                                                       : BL_TUPLE(params, images, labels)));
    expect_error("out of step", across(rank == 0 ? mixed : bl_op("neg"), BL_TUPLE(xs)));
    expect_error("intracommunicator", bl_mpi_apply(MPI_COMM_NULL, "batch", mixed, BL_TUPLE(xs)));
    expect_close("a call after the errors", across(mixed, BL_TUPLE(shard(xs, 7))),
                 shard(BL_CALL(mixed, xs), 7));
}

int main(int argc, char **argv) {
    bl_scope scope = bl_enter();
    expect_error("MPI_Init", across(bl_op("neg"), BL_TUPLE(1)));
    int rank_count;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    expect(rank_count == 2 && argc == 2, "two ranks and the digits file", bl_int(rank_count));
    bl_seed(0);
    if (failures == 0)
        check_results(argv[1]);
    bl_value outcome = bl_leave(scope, BL_NONE);
    expect(!bl_failed(outcome), "no other failure", outcome);
    MPI_Finalize();
    return failures != 0;
}
