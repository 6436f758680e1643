/* Whether a graph may stand for later calls of its function.
 *
 * Most may at once. But a function that makes a tensor from host data may use other data next time,
 * and one that keeps a tensor may read it then. Such a graph is *provisional*: the next call is
 * recorded too, and must do the same.
 */
#ifndef GRAPH_TRUST_H
#define GRAPH_TRUST_H

#include "graph/graph.h"

/* What one recording leaves for the next to be compared with. Zeroed, it stands for none. */
typedef struct graph_trust {
    bool is_provisional;
    bool is_repeat; /* it does what the provisional one before it did */
    kept_tensors kept;
    uint64_t guards, all; /* hashes of what its guards expect, and of everything */
} graph_trust;

/* Sets `*trust`, which holds that of the recording before, for a graph that is not yet simplified.
 * The earlier one's captures must still exist. Returns none, or an error that says why the function
 * cannot be replayed. A function may keep what it computes, and never read it, if `may_keep`. */
bl_value graph_judge(const graph *g, bool may_keep, graph_trust *trust);

/* A hash of all that it does. Returns none or an error. */
bl_value graph_fingerprint(const graph *g, uint64_t *hash);

/* A hash of what the guards expect, as in graph_trust. */
uint64_t graph_guard_hash(const graph *g);

#endif
