// A cache that is only as large as the values that come back. It starts small, and grows by one whenever a value is
// asked for that it has dropped. So a length curriculum, which never returns to a shape, does not fill it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>

namespace drawbar::fused {

template <class Key, class Value>
class LruCache {
 public:
  LruCache(size_t first_capacity, size_t most) : capacity_(first_capacity), most_(most) {}

  // Makes the value from `arguments` if it is not there.
  template <class... Argument>
  Value& get(const Key& key, const Argument&... arguments) {
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      make_room_for(key);
      found = entries_.emplace(key, Entry{Value(arguments...)}).first;
    }
    found->second.last_use = ++uses_;
    return found->second.value;
  }

 private:
  struct Entry {
    Value value;
    uint64_t last_use = 0;
  };

  void make_room_for(const Key& key) {
    if (dropped_.erase(key) > 0) capacity_ = std::min(capacity_ + 1, most_);
    if (entries_.size() < capacity_) return;
    const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; });
    if (dropped_.size() > 4 * most_) dropped_.clear();
    dropped_.insert(oldest->first);
    entries_.erase(oldest);
  }

  size_t capacity_;
  size_t most_;
  uint64_t uses_ = 0;
  std::map<Key, Entry> entries_;
  std::set<Key> dropped_;
};

}  // namespace drawbar::fused
