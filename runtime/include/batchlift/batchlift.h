/* Batchlift: vmap and composable derivatives for libtorch. This header includes all the other C
 * ones but mpi.h. */
#ifndef BATCHLIFT_H
#define BATCHLIFT_H

#include <batchlift/clipping.h>
#include <batchlift/collectives.h>
#include <batchlift/compile.h>
#include <batchlift/control.h>
#include <batchlift/custom.h>
#include <batchlift/diagnose.h>
#include <batchlift/elementwise.h>
#include <batchlift/function.h>
#include <batchlift/io.h>
#include <batchlift/model.h>
#include <batchlift/settings.h>
#include <batchlift/statistics.h>
#include <batchlift/tensor.h>
#include <batchlift/transforms.h>
#include <batchlift/value.h>

#ifndef __cplusplus
#include <batchlift/ops.h>
#endif

#endif
