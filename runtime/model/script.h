/* TorchScript files, which libtorch loads and runs. */
#ifndef MODEL_SCRIPT_H
#define MODEL_SCRIPT_H

#include "value/value.h"

/* Gives (function, parameters), as bl_load_model does. */
bl_value load_script(const char *path);

#endif
