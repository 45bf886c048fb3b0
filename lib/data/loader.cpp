#include "drawbar/loader.hpp"

#include <ATen/ops/stack.h>

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

namespace drawbar::detail {

at::Tensor stack(const std::vector<at::Tensor>& tensors) { return at::stack(tensors); }

struct Worker::Pool {
  boost::asio::thread_pool thread{1};
};

Worker::Worker() : pool_(std::make_unique<Pool>()) {}
Worker::~Worker() = default;

void Worker::post(std::function<void()> job) { boost::asio::post(pool_->thread, std::move(job)); }

}  // namespace drawbar::detail
