// A cache of a fixed number of values, which drops the least recently used.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace drawbar::fused {

template <class Key, class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // Returns the key's value. On a miss, it first constructs the value from `arguments`.
  template <class... Argument>
  Value& get(const Key& key, const Argument&... arguments) {
    auto found = entries_.find(key);
    if (found == entries_.end()) {
      if (entries_.size() == capacity_)
        entries_.erase(std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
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

  size_t capacity_;
  uint64_t uses_ = 0;
  std::map<Key, Entry> entries_;
};

}  // namespace drawbar::fused
