// Reads documents from a JSON Lines file.
#pragma once

#include <functional>
#include <string>

namespace drawbar::text {

// Gives `take` the string `field` of each line's object. Throws InputError, which names the file and the line.
void for_each_json_line(std::string_view text, const std::string& file, const std::string& field,
                        const std::function<void(std::string_view)>& take);

}  // namespace drawbar::text
