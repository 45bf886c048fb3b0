#pragma once

// Only the names in `drawbar` and `drawbar::nn` are for programs. Those in its other namespaces may change.
namespace drawbar::detail {

struct Access;

}
