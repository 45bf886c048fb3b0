// A sharding class has:
//   void plan(const drawbar_plan&)
//   void backward_begin(bool first, bool last),  void gradient_ready(int64_t),  void backward_end()
//   void publish()
//   optionally  void unit_enter(int64_t unit, bool in_backward),  void unit_exit(int64_t unit)
#pragma once

#include "../abi/sharding.h"
#include "plugin.hpp"

namespace drawbar::sdk {

// Wraps a drawbar_sharding_host, and throws where the C functions return a failure.
class ShardingHost {
 public:
  explicit ShardingHost(const drawbar_plan& plan) : table_(plan.host), engine_(plan.host->engine) {}

  drawbar_buffer allocate(drawbar_type type, int64_t count, int32_t memory) const {
    drawbar_buffer buffer{};
    check(table_->allocate(engine_, type, count, memory, &buffer));
    return buffer;
  }
  drawbar_buffer zeros(drawbar_type type, int64_t count, int32_t memory) const {
    const drawbar_buffer buffer = allocate(type, count, memory);
    zero(buffer);
    return buffer;
  }
  void release(drawbar_buffer buffer) const { check(table_->release(engine_, buffer)); }
  void zero(drawbar_buffer buffer) const { check(table_->zero(engine_, buffer)); }
  void copy(drawbar_buffer to, drawbar_buffer from, bool add = false) const {
    check(table_->copy(engine_, to, from, add ? 1 : 0));
  }

  void place_weight(int64_t parameter, drawbar_buffer home) const {
    check(table_->place_weight(engine_, parameter, home));
  }
  void withdraw_weight(int64_t parameter) const { check(table_->withdraw_weight(engine_, parameter)); }
  void restore_weight(int64_t parameter, drawbar_buffer home) const {
    check(table_->restore_weight(engine_, parameter, home));
  }
  void claim(int64_t parameter, int64_t offset, bool primary, drawbar_buffer weight, drawbar_buffer gradient) const {
    const drawbar_claim claim{sizeof(drawbar_claim), parameter, offset, primary ? 1 : 0, weight, gradient, 0};
    check(table_->claim(engine_, &claim));
  }
  void claim_copy(int64_t parameter, int64_t offset, drawbar_buffer weight) const {
    const drawbar_claim claim{sizeof(drawbar_claim), parameter, offset, 0, weight, {}, 1};
    check(table_->claim(engine_, &claim));
  }
  void read_gradient(int64_t parameter, int64_t offset, drawbar_buffer to, bool add) const {
    check(table_->read_gradient(engine_, parameter, offset, to, add ? 1 : 0));
  }
  void drop_gradient(int64_t parameter) const { check(table_->drop_gradient(engine_, parameter)); }

  drawbar_channel* split(drawbar_channel* parent, std::span<const int32_t> members) const {
    drawbar_channel* channel = nullptr;
    check(table_->split(engine_, parent, members.data(), static_cast<int32_t>(members.size()), &channel));
    return channel;
  }

  // Starts a collective. If it is a reduction, it sums.
  drawbar_ticket start(drawbar_channel* channel, int32_t kind, const std::string& tag, drawbar_buffer send,
                       drawbar_buffer receive) const {
    const drawbar_collective collective = drawbar_describe(kind, tag.c_str(), send, receive);
    drawbar_ticket ticket = 0;
    check(table_->start(engine_, channel, &collective, &ticket));
    return ticket;
  }
  bool test(drawbar_channel* channel, drawbar_ticket ticket) const {
    int32_t done = 0;
    check(table_->test(engine_, channel, ticket, &done));
    return done != 0;
  }
  void wait(drawbar_channel* channel, drawbar_ticket ticket) const { check(table_->wait(engine_, channel, ticket)); }

 private:
  const drawbar_sharding_host* table_;
  drawbar_engine* engine_;
};

namespace detail {
template <class Plugin>
inline constexpr drawbar_sharding sharding_table = [] {
  auto table = sized<drawbar_sharding>();
  table.plan = [](void* instance, const drawbar_plan* plan) {
    return guarded([&] { self<Plugin>(instance).plan(*plan); });
  };
  table.backward_begin = [](void* instance, int32_t first, int32_t last) {
    return guarded([&] { self<Plugin>(instance).backward_begin(first != 0, last != 0); });
  };
  table.gradient_ready = [](void* instance, int64_t parameter) {
    return guarded([&] { self<Plugin>(instance).gradient_ready(parameter); });
  };
  table.backward_end = [](void* instance) { return guarded([&] { self<Plugin>(instance).backward_end(); }); };
  table.publish = [](void* instance) { return guarded([&] { self<Plugin>(instance).publish(); }); };
  if constexpr (requires { &Plugin::unit_enter; }) {
    table.unit_enter = [](void* instance, int64_t unit, int32_t in_backward) {
      return guarded([&] { self<Plugin>(instance).unit_enter(unit, in_backward != 0); });
    };
    table.unit_exit = [](void* instance, int64_t unit) {
      return guarded([&] { self<Plugin>(instance).unit_exit(unit); });
    };
  }
  return table;
}();
}  // namespace detail

template <class Plugin>
inline constexpr drawbar_plugin sharding = detail::descriptor<Plugin>("sharding", &detail::sharding_table<Plugin>);

}  // namespace drawbar::sdk
