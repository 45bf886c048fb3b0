#include "host/instance.hpp"

#include "drawbar/error.hpp"

namespace drawbar::host {

Instance::Instance(Choice choice) : choice_(std::move(choice)) {
  const drawbar_plugin& descriptor = plugin().descriptor();
  void* made = nullptr;
  if (descriptor.create != nullptr) {
    const OptionView options(choice_.options);
    const drawbar_setup setup{sizeof(drawbar_setup), choice_.services, options.get()};
    check(descriptor.create(&setup, &made));
  }
  instance_ = {made, [destroy = descriptor.destroy](void* instance) {
                 if (destroy != nullptr) destroy(instance);
               }};
}

void Instance::fail(int32_t code, const std::string& message) const {
  if (code == DRAWBAR_PEER_FAILURE) throw PeerError(message);
  const std::string named = plugin().kind() + " " + plugin().name() + ": " + message;
  if (code == DRAWBAR_BAD_INPUT) throw InputError(choice_.origin + ": " + named);
  throw Error(named);
}

}  // namespace drawbar::host
