// `probe read|write FIRST` moves 64 bytes at that offset of a buffer of 100.
#include <cstdlib>
#include <string_view>
#include <vector>

int main(int /*count*/, char** arguments) {  // NOLINT(misc-const-correctness)
  using Unaligned [[gnu::vector_size(64), gnu::aligned(1)]] = char;
  std::vector<char> buffer(100);
  void* first = buffer.data() + std::strtol(arguments[2], nullptr, 10);
  static volatile Unaligned other;
  if (std::string_view(arguments[1]) == "read") {
    other = *static_cast<Unaligned*>(first);
  } else {
    *static_cast<Unaligned*>(first) = other;
  }
  return buffer[0];
}
