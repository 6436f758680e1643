#include "coverage/trackers/tracker.h"

extern const tracker batching_tracker;
extern const tracker derivative_tracker;
extern const tracker export_tracker, export_reference_tracker;

const tracker *const trackers[] = {
    &batching_tracker, &derivative_tracker, &export_tracker, &export_reference_tracker, NULL,
};
