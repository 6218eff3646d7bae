// A saved cache's way between a daemon and a file on this side.
#pragma once

#include <filesystem>
#include <functional>

#include "attnd/client/channel/connection.h"

namespace attnd::client {

// The handle is as in SaveRequest and RestoreRequest. Each is sent once, and the connection's timeout is for each
// message. They also throw std::system_error for the file.
v1::Contents save_to(Connection& connection, uint64_t handle, const std::filesystem::path& path);
v1::Contents restore_from(Connection& connection, uint64_t handle, const std::filesystem::path& path,
                          const v1::Limits& limits, const std::function<bool()>& confirm = {});

}  // namespace attnd::client
