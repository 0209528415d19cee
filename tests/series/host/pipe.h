// The driver talks to the test process in lines of words on stdin and stdout.

#pragma once

#include <iostream>
#include <stdexcept>
#include <string>

template <typename... Words>
void send(const Words&... words) {
  ((std::cout << words << ' '), ...) << std::endl;
}

template <typename T = std::string>
T receive() {
  T word;
  if (!(std::cin >> word)) {
    throw std::runtime_error("The test process sent too little.");
  }
  return word;
}

// Bytes travel as one word: an x, then two hex digits for each.
inline std::string to_word(const void* data, size_t size) {
  std::string word = "x";
  for (size_t i = 0; i < size; i++) {
    auto byte = static_cast<const unsigned char*>(data)[i];
    word += "0123456789abcdef"[byte / 16];
    word += "0123456789abcdef"[byte % 16];
  }
  return word;
}

inline std::string receive_bytes() {
  auto digit = [](char c) { return c <= '9' ? c - '0' : c - 'a' + 10; };
  std::string word = receive(), bytes;
  for (size_t i = 1; i < word.size(); i += 2) {
    bytes += static_cast<char>(16 * digit(word[i]) + digit(word[i + 1]));
  }
  return bytes;
}
