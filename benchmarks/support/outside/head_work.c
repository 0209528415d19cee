// Preloaded in front of BLAS on Linux, this adds up the work of the float32
// matmuls that have the vocabulary's size as one of their dimensions.
// sitecustomize.py sets that size and reads the sum.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>

int vocabulary_size;
_Atomic int64_t head_multiplications;

typedef void Sgemm(
    int,
    int,
    int,
    int,
    int,
    int,
    float,
    const float*,
    int,
    const float*,
    int,
    float,
    float*,
    int);

// A BLAS that is preloaded after this library comes first, and else the one
// that MLX links.
static Sgemm* find_sgemm(void) {
  void* found = dlsym(RTLD_NEXT, "cblas_sgemm");
  return found
      ? found
      : dlsym(dlopen("libmlx.so", RTLD_LAZY | RTLD_NOLOAD), "cblas_sgemm");
}

void cblas_sgemm(
    int layout,
    int transpose_a,
    int transpose_b,
    int m,
    int n,
    int k,
    float alpha,
    const float* a,
    int lda,
    const float* b,
    int ldb,
    float beta,
    float* c,
    int ldc) {
  static _Thread_local Sgemm* sgemm;
  if (!sgemm) {
    sgemm = find_sgemm();
  }
  if (m == vocabulary_size || n == vocabulary_size || k == vocabulary_size) {
    head_multiplications += (int64_t)m * n * k;
  }
  sgemm(
      layout,
      transpose_a,
      transpose_b,
      m,
      n,
      k,
      alpha,
      a,
      lda,
      b,
      ldb,
      beta,
      c,
      ldc);
}
