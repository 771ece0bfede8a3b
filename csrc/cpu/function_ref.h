// A callable that someone else owns. With c10's, the kernels would include a torch header, and a
// compiler cache could not share them between torch releases.
#pragma once

#include <cstddef>

namespace normops::cpu {

template <class... Args>
class FunctionRef {
 public:
  // NOLINTBEGIN(misc-explicit-constructor): it stands in for what it is made from
  FunctionRef(std::nullptr_t) {}

  template <class Body>
  FunctionRef(const Body& body)
      : body_(&body), call_([](const void* target, Args... args) {
          (*static_cast<const Body*>(target))(args...);
        }) {}
  // NOLINTEND(misc-explicit-constructor)

  explicit operator bool() const { return call_ != nullptr; }
  void operator()(Args... args) const { call_(body_, args...); }

 private:
  const void* body_ = nullptr;
  void (*call_)(const void*, Args...) = nullptr;
};

}  // namespace normops::cpu
