// A minimal coroutine type, so that a collective of several phases is written as one function and never blocks.
#pragma once

#include <coroutine>
#include <utility>

namespace drawbar::communication {

// A coroutine that runs only when resumed. Its exceptions go to whoever resumed it.
class Task {
 public:
  // NOLINTBEGIN(readability-identifier-naming, readability-convert-member-functions-to-static): set by the language
  struct promise_type {
    Task get_return_object() { return Task(std::coroutine_handle<promise_type>::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { throw; }
  };
  // NOLINTEND(readability-identifier-naming, readability-convert-member-functions-to-static)

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

  void resume() const { handle_.resume(); }
  bool done() const { return handle_.done(); }

 private:
  explicit Task(std::coroutine_handle<> handle) : handle_(handle) {}

  std::coroutine_handle<> handle_;
};

}  // namespace drawbar::communication
