/* The shim's own mutexes, which a fork must wait for (value/lock.h). */
#ifndef ATEN_MUTEXES_H
#define ATEN_MUTEXES_H

#include <pthread.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { SHIM_KERNELS_MUTEX, SHIM_FORWARD_MODE_MUTEX, SHIM_MUTEXES };

pthread_mutex_t *shim_mutex(int index);

#ifdef __cplusplus
}
#endif

#endif
