// What metal-cpp needs of a framework that zig does not ship.

#pragma once

#include <dispatch/dispatch.h>

typedef double CFTimeInterval;
