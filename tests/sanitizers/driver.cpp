// Runs launches that arrive on standard input, with every buffer in an allocation of exactly its size.
// check_kernels.py is the other side.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "../../torch_ferrum/csrc/runtime/runtime.h"

namespace {

using ferrum::Int;

constexpr int THREADS = 3;

std::int32_t parallel_for(Int begin, Int end, Int, void (*body)(Int, Int, void*), void* context) {
  std::vector<std::jthread> threads;
  for (Int index = begin; index < end; ++index) threads.emplace_back(body, index, index + 1, context);
  return 0;
}

std::int32_t get_num_threads(std::uint32_t* count) { return *count = THREADS, 0; }

void receive(void* to, Int bytes) {
  if (bytes && std::fread(to, bytes, 1, stdin) != 1) std::exit(0);
}

Int receive_number() {
  Int number;
  return receive(&number, sizeof number), number;
}

void send(const void* from, Int bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  std::fwrite(from, 1, bytes, stdout);
}

struct Buffer {
  Int size;
  std::unique_ptr<char[]> memory;
  char* data;

  Buffer(Int size, Int misalignment)
      : size(size), memory(new char[misalignment + size]), data(memory.get() + misalignment) {}
};

Buffer receive_buffer(Int misalignment = 0) {
  Buffer buffer(receive_number(), misalignment);
  receive(buffer.data, buffer.size);
  return buffer;
}

void serve_launch() {
  const Buffer name = receive_buffer(), words = receive_buffer();
  Int* plan = reinterpret_cast<Int*>(words.data);
  plan[0] = reinterpret_cast<Int>(dlsym(RTLD_DEFAULT, std::string(name.data, name.size).c_str()));

  std::vector<Buffer> regions;
  for (Int count = receive_number(); count > 0; --count) regions.push_back(receive_buffer(receive_number()));
  std::vector<void*> pointers;
  for (Int count = receive_number(); count > 0; --count) {
    const Int region = receive_number(), offset = receive_number();
    pointers.push_back(region < 0 ? nullptr : regions[region].data + offset);
  }
  const Buffer workspace(ferrum::ferrum_workspace(plan), 0);
  std::memset(workspace.data, 0xFF, workspace.size);
  pointers.push_back(workspace.data);

  const char* error = ferrum::ferrum_launch(plan, pointers.data()) == ferrum::Status::ok ? "" : ferrum::ferrum_error();
  send(error, std::strlen(error));
  for (const Buffer& region : regions) send(region.data, region.size);
  std::fflush(stdout);
}

}  // namespace

int main() {
  ferrum::ferrum_use_threads(parallel_for, get_num_threads);
  while (true) serve_launch();
}
