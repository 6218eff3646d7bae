// Keeps the process's size near what it uses. glibc keeps freed memory in the arena that it came from, and has eight
// arenas a core, so a burst of uploads on other threads would otherwise cost its size again.
#pragma once

#include <thread>

namespace attnd::server {

// Until it is destroyed, it gives free memory back to the system each time that the process has grown by 64 MiB.
// Steady traffic never pays for that.
std::jthread start_trimming_heap();

}  // namespace attnd::server
