/* The check behind the export tracker. */
#ifndef COVERAGE_TRACKERS_EXPORT_CHECK_H
#define COVERAGE_TRACKERS_EXPORT_CHECK_H

#include "coverage/trackers/checks.h"

/* The lowest opsets at which an op's real-valued samples have just been exported; 0 if the first
 * of them does not export. A later one that does not is named in the reason.  */
typedef struct export_verdict {
    int forward, gradient;
    verdict reason;
} export_verdict;

/* With a `folder`, leaves there "<op>-<sample>-<forward or gradient>.onnx" at that opset, and
 * beside it a safetensors file with inputs for the model and the op's results for those. Failing to
 * is the outcome OUTCOME_WRONG. */
void check_op_export(const op_record *op, const char *folder, export_verdict *v);

#endif
