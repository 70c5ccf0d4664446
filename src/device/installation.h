#pragma once

#include "core/installation.h"
