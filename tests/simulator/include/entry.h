// What a translated kernel and its entry point need from the runtime.

#pragma once

extern "C" void*
sim_threadgroup(const char* name, unsigned long size, unsigned long item_size);

namespace sim {

// These take their type from the kernel's parameter.
struct Pointer {
  char* data;
  template <typename T>
  operator T*() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Reference {
  char* data;
  template <typename T>
  operator T&() const {
    return *reinterpret_cast<T*>(data);
  }
};

template <typename T>
T& shared(const char* name) {
  // Threads may write the lanes of one vector separately.
  constexpr auto item_size = alignof(T) < 4 ? alignof(T) : 4;
  return *static_cast<T*>(sim_threadgroup(name, sizeof(T), item_size));
}

} // namespace sim
