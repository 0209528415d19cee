// What metal-cpp needs of a framework that zig does not ship.

#pragma once

typedef struct __IOSurface* IOSurfaceRef;
