// Runs a kernel with one fiber per thread. The kernel is compiled with
// -fsanitize=thread, and the hooks at the end check each load and store.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  SIMD_SIZE = 32,
  MAX_THREADS = 1024,
  MAX_REGIONS = 64,
  THREADGROUP_BYTES = 32768,
  GUARD_BYTES = 4096,
  // Not a power of two, or every stack would use the same cache sets.
  STACK_BYTES = 32768 + 320,
  PAGE_CELLS = 1024,
  SEVERAL = UINT16_MAX,
};

// A space's bit in mem_flags is 1 << space.
enum Space { DEVICE, THREADGROUP };
enum State { NEW, READY, AT_BARRIER, AT_MAX, AT_SUM, AT_SHUFFLE, DONE };

// Buffer and Launch are mirrored in library.py.
typedef struct {
  const char* name;
  char* data;
  size_t size;
  size_t item_size;
  bool writable;
  bool initialized;
  bool must_write;
} Buffer;

// In the order of ATTRIBUTES in source.py.
typedef struct {
  uint32_t in_grid[3], in_group[3], group[3], group_size[3], groups[3], grid[3];
  uint32_t index[3], lane[3], simd[3], simds[3], simd_size[3];
} Attributes;

typedef struct {
  void (*kernel)(char** buffers, const Attributes*);
  Buffer* buffers;
  size_t n_buffers;
  uint32_t grid[3]; // in threads
  uint32_t group_size[3];
  uint32_t (*chosen)[3]; // null for every threadgroup
  size_t n_chosen;
} Launch;

// An element's last write and read. Epoch 0 is never.
typedef struct {
  uint32_t write_epoch, read_epoch;
  uint16_t writer, reader;
} Cell;

typedef struct {
  Buffer buffer;
  enum Space space;
  int shift; // from bytes to cells
  Cell** pages; // made on first touch, so that a sparse buffer is cheap
} Region;

typedef struct {
  jmp_buf context;
  enum State state;
  int line;
  int flags; // of a barrier, or a shuffle's mask
  float value;
} Fiber;

static const Launch* launch;
static char** arguments;
static Region regions[MAX_REGIONS];
static int n_regions;
static size_t threadgroup_bytes;

static Fiber fibers[MAX_THREADS];
static _Alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
static jmp_buf scheduler, on_fault;
static Attributes attributes;
static int current;

// A space's epoch advances at each barrier that names it. Epochs before
// group_epoch belong to other threadgroups, which nothing orders.
static uint32_t last_epoch, group_epoch, epochs[2];
static char message[512];

///////////////////////////////////////////////////////////////////////////////
// Memory
///////////////////////////////////////////////////////////////////////////////

static _Noreturn void fault(const char* format, ...) {
  va_list args;
  va_start(args, format);
  size_t n = vsnprintf(message, sizeof(message), format, args);
  va_end(args);
  if (current >= 0 && n < sizeof(message)) {
    const uint32_t* g = attributes.group;
    const char* place = " (thread %d of threadgroup %u, %u, %u)";
    snprintf(
        message + n, sizeof(message) - n, place, current, g[0], g[1], g[2]);
  }
  _longjmp(on_fault, 1);
}

static size_t page_count(const Region* r) {
  return r->buffer.writable ? (r->buffer.size >> r->shift) / PAGE_CELLS + 1 : 0;
}

static void add_region(Buffer buffer, enum Space space) {
  if (n_regions == MAX_REGIONS) {
    fault("too many buffers and threadgroup variables");
  }
  Region* r = &regions[n_regions++];
  *r = (Region){buffer, space, __builtin_ctzl(buffer.item_size), NULL};
  r->pages = calloc(page_count(r), sizeof(Cell*));
}

static void free_regions(void) {
  for (Region* r = regions; r < regions + n_regions; r++) {
    for (size_t i = 0; i < page_count(r); i++) {
      free(r->pages[i]);
    }
    free(r->pages);
    if (r->space == THREADGROUP) {
      free(r->buffer.data - GUARD_BYTES);
    }
  }
  n_regions = 0;
  threadgroup_bytes = 0;
}

static Cell* cell(Region* r, size_t i) {
  Cell** page = &r->pages[i / PAGE_CELLS];
  if (!*page) {
    *page = calloc(PAGE_CELLS, sizeof(Cell));
  }
  return *page + i % PAGE_CELLS;
}

// The storage of a threadgroup variable, which the address of `name` tells.
void* sim_threadgroup(const char* name, size_t size, size_t item_size) {
  for (int i = n_regions - 1; i >= 0; i--) {
    if (regions[i].buffer.name == name) {
      return regions[i].buffer.data;
    }
  }
  threadgroup_bytes += size;
  if (threadgroup_bytes > THREADGROUP_BYTES) {
    fault("more than %d bytes of threadgroup memory", THREADGROUP_BYTES);
  }
  char* data = (char*)calloc(size + 2 * GUARD_BYTES, 1) + GUARD_BYTES;
  add_region((Buffer){name, data, size, item_size, true}, THREADGROUP);
  return data;
}

static bool unordered(const Region* r, uint32_t epoch, int thread) {
  if (epoch < group_epoch) {
    return epoch != 0 && r->space == DEVICE;
  }
  return epoch == epochs[r->space] && thread != current;
}

static void record(Region* r, size_t i, bool write) {
  Cell* c = cell(r, i);
  const char* name = r->buffer.name;
  uint32_t now = epochs[r->space];
  if (unordered(r, c->write_epoch, c->writer)) {
    const char* verb = write ? "write" : "read";
    fault("race: %s of %s[%zu], which another thread writes", verb, name, i);
  }
  if (write) {
    if (unordered(r, c->read_epoch, c->reader)) {
      fault("race: write of %s[%zu], which another thread reads", name, i);
    }
    c->write_epoch = now;
    c->writer = current;
    return;
  }
  if (!r->buffer.initialized && c->write_epoch < group_epoch) {
    fault("unwritten memory: read of %s[%zu]", name, i);
  }
  // Keep an earlier read that a write by this thread would race with.
  if (unordered(r, c->read_epoch, c->reader)) {
    c->reader = SEVERAL;
  } else {
    c->read_epoch = now;
    c->reader = current;
  }
}

static bool is_program_constant(const void* address) {
  Dl_info found, kernel;
  return dladdr(address, &found) && dladdr((void*)launch->kernel, &kernel) &&
      found.dli_fbase == kernel.dli_fbase;
}

static _Noreturn void out_of_bounds(const char* address, bool write) {
  const Buffer* nearest = &regions[0].buffer;
  long least = __LONG_MAX__;
  for (int i = 0; i < n_regions; i++) {
    const Buffer* b = &regions[i].buffer;
    long distance = labs(address - b->data - (long)b->size / 2) - b->size / 2;
    if (distance < least) {
      least = distance;
      nearest = b;
    }
  }
  fault(
      "out of bounds: %s at byte %td of %s, which has %zu%s",
      write ? "write" : "read",
      address - nearest->data,
      nearest->name,
      nearest->size,
      nearest->writable ? "" : " and is read-only");
}

static void check(const char* address, size_t size, bool write) {
  if ((uintptr_t)address - (uintptr_t)stacks[current] < STACK_BYTES) {
    return;
  }
  // A donated buffer is bound twice, and its writable region keeps the record.
  bool readable = false;
  for (Region* r = regions; r < regions + n_regions; r++) {
    size_t offset = (uintptr_t)address - (uintptr_t)r->buffer.data;
    if (offset >= r->buffer.size || size > r->buffer.size - offset) {
      continue;
    }
    if (r->buffer.writable) {
      size_t last = (offset + size - 1) >> r->shift;
      for (size_t i = offset >> r->shift; i <= last; i++) {
        record(r, i, write);
      }
      return;
    }
    readable = true;
  }
  if (write || !(readable || is_program_constant(address))) {
    out_of_bounds(address, write);
  }
}

static void check_outputs(void) {
  current = -1;
  for (Region* r = regions; r < regions + n_regions; r++) {
    size_t n = r->buffer.must_write ? r->buffer.size >> r->shift : 0;
    for (size_t i = 0; i < n; i++) {
      if (cell(r, i)->write_epoch == 0) {
        fault("unwritten output: %s[%zu]", r->buffer.name, i);
      }
    }
  }
}

///////////////////////////////////////////////////////////////////////////////
// Threads
///////////////////////////////////////////////////////////////////////////////

static void run_thread(void) {
  launch->kernel(arguments, &attributes);
  fibers[current].state = DONE;
  _longjmp(scheduler, 1);
}

static void start_thread(void) {
  Attributes* a = &attributes;
  a->index[0] = current;
  a->lane[0] = current % SIMD_SIZE;
  a->simd[0] = current / SIMD_SIZE;
  for (uint32_t d = 0, rest = current; d < 3; rest /= a->group_size[d++]) {
    a->in_group[d] = rest % a->group_size[d];
    a->in_grid[d] = a->group[d] * launch->group_size[d] + a->in_group[d];
  }
  // swapcontext would make a system call at every switch.
  char* top = stacks[current] + STACK_BYTES;
#if defined(__x86_64__)
  asm volatile("mov %0, %%rsp; call *%1" ::"r"(top), "r"(run_thread)
               : "memory");
#elif defined(__aarch64__)
  asm volatile("mov sp, %0\n blr %1" ::"r"(top), "r"(run_thread) : "memory");
#else
#error "The simulator runs on x86-64 and arm64."
#endif
}

// Runs a thread until it waits or returns.
static void resume(int thread) {
  current = thread;
  if (_setjmp(scheduler)) {
    return;
  }
  if (fibers[current].state == NEW) {
    start_thread();
  }
  _longjmp(fibers[current].context, 1);
}

static float suspend(enum State state, int line, float value) {
  Fiber* fiber = &fibers[current];
  fiber->state = state;
  fiber->line = line;
  fiber->value = value;
  if (!_setjmp(fiber->context)) {
    _longjmp(scheduler, 1);
  }
  return fibers[current].value;
}

void sim_barrier(int flags, int line) {
  fibers[current].flags = flags;
  suspend(AT_BARRIER, line, 0);
}

float sim_simd_max(float x, int line) {
  return suspend(AT_MAX, line, x);
}

float sim_simd_sum(float x, int line) {
  return suspend(AT_SUM, line, x);
}

float sim_simd_shuffle_xor(float x, int mask, int line) {
  fibers[current].flags = mask;
  return suspend(AT_SHUFFLE, line, x);
}

static bool is_reducing(const Fiber* lane) {
  return lane->state >= AT_MAX && lane->state <= AT_SHUFFLE;
}

static void shuffle(Fiber* lanes, int n, const float* values) {
  for (int i = 0; i < n; i++) {
    if (is_reducing(&lanes[i])) {
      int from = i ^ lanes[i].flags;
      if (from >= n || !is_reducing(&lanes[from])) {
        fault("shuffle from lane %d, which is inactive", from);
      }
      lanes[i].value = values[from];
    }
  }
}

// Reduces over the lanes that wait for it, if any. The others are inactive.
static bool reduce(Fiber* lanes, int n) {
  const Fiber* first = lanes;
  while (!is_reducing(first)) {
    if (++first == lanes + n) {
      return false;
    }
  }
  bool sum = first->state == AT_SUM;
  float values[SIMD_SIZE];
  for (int i = 0; i < SIMD_SIZE; i++) {
    values[i] = sum ? 0 : -INFINITY;
    if (i < n && is_reducing(&lanes[i])) {
      if (lanes[i].state != first->state || lanes[i].line != first->line) {
        fault("divergent SIMD group: its lanes are in different reductions");
      }
      values[i] = lanes[i].value;
    }
  }
  bool is_shuffle = first->state == AT_SHUFFLE;
  if (is_shuffle) {
    shuffle(lanes, n, values);
  }
  for (int half = SIMD_SIZE / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) {
      float a = values[i], b = values[i + half];
      values[i] = sum ? a + b : (a > b || isnan(a) ? a : b);
    }
  }
  for (int i = 0; i < n; i++) {
    if (is_reducing(&lanes[i])) {
      lanes[i].state = READY;
      lanes[i].value = is_shuffle ? lanes[i].value : values[0];
    }
  }
  return true;
}

static void run_simd_group(int first, int n) {
  do {
    for (int i = first; i < first + n; i++) {
      if (fibers[i].state == NEW || fibers[i].state == READY) {
        resume(i);
      }
    }
  } while (reduce(fibers + first, n));
}

// Lets the threads past their barrier. False if they have all returned.
static bool pass_barrier(int n) {
  const Fiber* first = &fibers[0];
  bool waiting = first->state == AT_BARRIER;
  for (current = n - 1; current >= 0; current--) {
    Fiber* f = &fibers[current];
    if (f->state != first->state ||
        (waiting && (f->line != first->line || f->flags != first->flags))) {
      fault("divergent barrier: this thread and thread 0 do not meet");
    }
    f->state = READY;
  }
  for (int space = DEVICE; space <= THREADGROUP; space++) {
    if (waiting && first->flags & 1 << space) {
      epochs[space] = ++last_epoch;
    }
  }
  return waiting;
}

static void run_threadgroup(const uint32_t group[3]) {
  int n = 1;
  for (int d = 0; d < 3; d++) {
    // The threadgroups at the grid's edge are smaller.
    uint32_t size = launch->group_size[d];
    uint32_t left = launch->grid[d] - group[d] * size;
    attributes.group[d] = group[d];
    n *= attributes.group_size[d] = left < size ? left : size;
  }
  attributes.simds[0] = (n + SIMD_SIZE - 1) / SIMD_SIZE;
  group_epoch = epochs[DEVICE] = epochs[THREADGROUP] = ++last_epoch;
  for (int i = 0; i < n; i++) {
    fibers[i].state = NEW;
  }
  do {
    for (int i = 0; i < n; i += SIMD_SIZE) {
      run_simd_group(i, n - i < SIMD_SIZE ? n - i : SIMD_SIZE);
    }
  } while (pass_barrier(n));
}

static void run_grid(void) {
  uint32_t* groups = attributes.groups;
  attributes.simd_size[0] = SIMD_SIZE;
  for (int d = 0; d < 3; d++) {
    size_t size = launch->group_size[d];
    attributes.grid[d] = launch->grid[d];
    groups[d] = (launch->grid[d] + size - 1) / size;
  }
  if (launch->chosen) {
    for (size_t i = 0; i < launch->n_chosen; i++) {
      run_threadgroup(launch->chosen[i]);
    }
    return;
  }
  for (uint32_t z = 0; z < groups[2]; z++) {
    for (uint32_t y = 0; y < groups[1]; y++) {
      for (uint32_t x = 0; x < groups[0]; x++) {
        run_threadgroup((uint32_t[]){x, y, z});
      }
    }
  }
}

// Returns the first fault, or null. With negative strides, the pointer that the
// kernel gets is not the start of its buffer.
const char* sim_launch(const Launch* request, char** pointers) {
  launch = request;
  arguments = pointers;
  last_epoch = 0;
  message[0] = 0;
  if (!_setjmp(on_fault)) {
    for (size_t i = 0; i < launch->n_buffers; i++) {
      add_region(launch->buffers[i], DEVICE);
    }
    run_grid();
    check_outputs();
  }
  free_regions();
  return message[0] ? message : NULL;
}

///////////////////////////////////////////////////////////////////////////////
// What the compiler calls
///////////////////////////////////////////////////////////////////////////////

static _Noreturn void misaligned(const void* address) {
  fault("misaligned access at %zu past 16 bytes", (size_t)address % 16);
}

// -fsanitize=alignment misses a vector that is loaded for one of its lanes.
#define HOOK(name, size, write, alignment)  \
  void __tsan_##name##size(void* address) { \
    if ((size_t)address % alignment != 0) { \
      misaligned(address);                  \
    }                                       \
    check(address, size, write);            \
  }

#define HOOKS(size)                    \
  HOOK(read, size, false, size)        \
  HOOK(write, size, true, size)        \
  HOOK(unaligned_read, size, false, 1) \
  HOOK(unaligned_write, size, true, 1)

HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __tsan_init(void) {}

void* __tsan_memset(void* to, int value, size_t size) {
  if (size > 0) {
    check(to, size, true);
  }
  return memset(to, value, size);
}

void* __tsan_memmove(void* to, const void* from, size_t size) {
  if (size > 0) {
    check(from, size, false);
    check(to, size, true);
  }
  return memmove(to, from, size);
}

void* __tsan_memcpy(void* to, const void* from, size_t size) {
  return __tsan_memmove(to, from, size);
}

void __ubsan_handle_type_mismatch_v1(void* site, void* address) {
  (void)site;
  misaligned(address);
}

void __ubsan_handle_out_of_bounds(void* site, long index) {
  (void)site;
  fault("out of bounds: index %ld of an array", index);
}

// Rounds to the nearest bfloat, ties to even. The result goes in the low half
// of a float's register: returning __bf16 would compile to a call of this.
float __truncsfbf2(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof(bits));
  bits = isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  memcpy(&x, &bits, sizeof(x));
  return x;
}
