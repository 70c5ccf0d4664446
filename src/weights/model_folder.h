#pragma once

#include "models/registry.h"
#include "weights/model_store.h"

namespace whelp {
using ModelFolder = ModelStore;
}
