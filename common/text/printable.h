// Keeps text that gradkeel quotes from acting on a terminal. Each function that prints gradkeel's own
// messages calls it on the whole message. It keeps no state, so any thread may call it.
#pragma once

#include <string>
#include <string_view>

namespace gradkeel {

// Makes text from a user safe to show: valid UTF-8, with no control character but line ends and tabs.
std::string printable(std::string_view text);

}  // namespace gradkeel
