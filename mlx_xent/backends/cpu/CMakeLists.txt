cmake_minimum_required(VERSION 3.25)
project(mlx_xent_cpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The user waits for this build, so only the kernels are optimized fully.
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# Not find_package(MLX), which asks a CUDA build's users for the CUDA toolkit.
find_path(MLX_INCLUDE_DIR mlx/array.h REQUIRED)
find_library(MLX_LIBRARY mlx REQUIRED)

add_library(kernels OBJECT copy.cpp divergence.cpp gradient.cpp plan.cpp
                           statistics.cpp tile.cpp)
set_target_properties(kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_options(kernels PRIVATE -O2 -ftree-vectorize -fno-fast-math
                                       -fno-trapping-math -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(kernels PRIVATE -march=native
                                         -mprefer-vector-width=512)
endif()

# The ABI options are those of MLX's own module, whose arrays this one takes.
nanobind_add_module(_xent_cpu NB_STATIC STABLE_ABI FREE_THREADED NOMINSIZE
                    NB_DOMAIN mlx primitives.cpp)
set_target_properties(_xent_cpu PROPERTIES SUFFIX ".so")
target_include_directories(_xent_cpu SYSTEM PRIVATE ${MLX_INCLUDE_DIR})
target_link_libraries(_xent_cpu PRIVATE kernels ${MLX_LIBRARY} Threads::Threads)

# As one source file, nanobind's library compiles several times faster.
get_directory_property(targets BUILDSYSTEM_TARGETS)
list(FILTER targets INCLUDE REGEX "^nanobind")
set_target_properties(${targets} PROPERTIES UNITY_BUILD ON
                                            UNITY_BUILD_BATCH_SIZE 0)
