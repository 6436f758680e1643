/* Batchlift's transport on MPI. Counts are ints, since Open MPI lacks the calls of MPI 4 that take
 * larger ones, so a large exchange goes in pieces. */
#include <batchlift/mpi.h>

#include <stdlib.h>
#include <string.h>

/* The most that one call exchanges. A test sets it lower, to get pieces from small tensors. */
#ifndef PIECE_BYTES
#define PIECE_BYTES (1 << 30)
#endif

typedef struct connection {
    MPI_Comm comm;
    int rank, rank_count;
    int *counts, *starts;
    char message[MPI_MAX_ERROR_STRING];
} connection;

static const char *outcome(connection *self, int code) {
    int length;
    if (code == MPI_SUCCESS)
        return NULL;
    return MPI_Error_string(code, self->message, &length) == MPI_SUCCESS ? self->message
                                                                         : "MPI failed";
}

/* How many of the items that are left go into the next piece. */
static int next_piece(size_t left, size_t item_size) {
    size_t most = PIECE_BYTES / item_size;
    return (int)(left < most ? left : most);
}

/* Each rank broadcasts its bytes in turn, which needs no offsets that might not fit an int. */
static int gather_in_pieces(connection *self, const void *own, char *all, const size_t *sizes) {
    int code = MPI_SUCCESS;
    for (int rank = 0; rank < self->rank_count; all += sizes[rank++]) {
        if (rank == self->rank && sizes[rank] > 0)
            memcpy(all, own, sizes[rank]);
        for (size_t done = 0; done < sizes[rank] && code == MPI_SUCCESS; done += PIECE_BYTES)
            code = MPI_Bcast(all + done, next_piece(sizes[rank] - done, 1), MPI_BYTE, rank,
                             self->comm);
    }
    return code;
}

static const char *gather(void *context, const void *own, void *all, const size_t *sizes) {
    connection *self = context;
    size_t total = 0;
    for (int rank = 0; rank < self->rank_count; total += sizes[rank++]) {
        if (sizes[rank] > PIECE_BYTES - total)
            return outcome(self, gather_in_pieces(self, own, all, sizes));
        self->counts[rank] = (int)sizes[rank];
        self->starts[rank] = (int)total;
    }
    return outcome(self, MPI_Allgatherv(own, self->counts[self->rank], MPI_BYTE, all, self->counts,
                                        self->starts, MPI_BYTE, self->comm));
}

static const char *add(void *context, void *elements, size_t count, size_t element_size) {
    connection *self = context;
    MPI_Datatype type = element_size == sizeof(float) ? MPI_FLOAT : MPI_DOUBLE;
    void *in_place = MPI_IN_PLACE; // NOLINT(performance-no-int-to-ptr)
    int code = MPI_SUCCESS;
    for (size_t done = 0; done < count && code == MPI_SUCCESS;) {
        int piece = next_piece(count - done, element_size);
        code = MPI_Allreduce(in_place, (char *)elements + done * element_size, piece, type, MPI_SUM,
                             self->comm);
        done += (size_t)piece;
    }
    return outcome(self, code);
}

bl_value bl_mpi_apply(MPI_Comm comm, const char *axis, bl_value f, bl_value args) {
    int started = 0, finished = 0, between_groups = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&finished);
    if (!started || finished)
        return bl_error("mpi_apply: call it between MPI_Init and MPI_Finalize");
    connection self = {comm};
    if (comm == MPI_COMM_NULL || MPI_Comm_test_inter(comm, &between_groups) != MPI_SUCCESS ||
        between_groups || MPI_Comm_rank(comm, &self.rank) != MPI_SUCCESS ||
        MPI_Comm_size(comm, &self.rank_count) != MPI_SUCCESS)
        return bl_error("mpi_apply: the communicator must be a valid intracommunicator");
    self.counts = calloc((size_t)self.rank_count, sizeof *self.counts);
    self.starts = calloc((size_t)self.rank_count, sizeof *self.starts);
    bl_transport transport = {sizeof transport, self.rank, self.rank_count, &self, gather, add};
    bl_value result = self.counts && self.starts ? bl_apply_across(&transport, axis, f, args)
                                                 : bl_error("out of memory");
    free(self.counts);
    free(self.starts);
    return result;
}
