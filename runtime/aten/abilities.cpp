#include "aten/abilities.h"

#include "aten/compat.hpp"

bool shim_is_able(shim_ability ability) {
    return compat::is_able(ability);
}
