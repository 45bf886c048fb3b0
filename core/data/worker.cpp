#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "drawbar/loader.hpp"

namespace drawbar::detail {

struct Worker::Pool {
  boost::asio::thread_pool thread{1};
};

Worker::Worker() : pool_(std::make_unique<Pool>()) {}
Worker::~Worker() = default;

void Worker::post(std::function<void()> job) { boost::asio::post(pool_->thread, std::move(job)); }

}  // namespace drawbar::detail
