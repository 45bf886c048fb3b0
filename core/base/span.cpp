#include "base/span.hpp"

namespace drawbar::base {
namespace {

thread_local std::weak_ptr<SpanListener> thread_listener;

}  // namespace

void Span::report_to(std::weak_ptr<SpanListener> listener) { thread_listener = std::move(listener); }

Span::Span(std::string_view name, std::string_view suffix) : listener_(thread_listener.lock()) {
  if (!listener_) return;
  name_.append(name).append(suffix);
  began_ = SpanListener::Clock::now();
}

// NOLINTNEXTLINE(bugprone-exception-escape): it throws only when memory runs out
Span::~Span() {
  if (listener_) listener_->add_span(name_, began_);
}

}  // namespace drawbar::base
