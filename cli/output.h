#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradkeel::cli {

// To standard output, at once. False if its reader has left, as `head` does; any other failure throws Error.
bool print(std::string_view text);

void warn(const std::vector<std::string>& warnings);

using Row = std::vector<std::string>;

// Rows of the same length, with their columns aligned.
std::string align(const std::vector<Row>& rows);

}  // namespace gradkeel::cli
