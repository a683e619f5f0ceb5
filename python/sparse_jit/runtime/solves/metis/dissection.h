// Asking METIS for an order, in a process of its own. `dissect.py` is the other end, and says why.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" char** environ;

namespace sparse_jit {

// `../__init__.py` sets this command. It is never destroyed, since XLA's threads may outlive static
// destructors.
inline std::vector<std::string>& dissection_command = *new std::vector<std::string>;

class Dissection {
 public:
  Dissection() {
    int ends[2];
#ifdef SOCK_CLOEXEC
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) Fail();
#else  // macOS sets the flag in a second step.
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) Fail();
    for (int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
#endif
    std::vector<char*> words;
    for (std::string& word : dissection_command) words.push_back(word.data());
    words.push_back(nullptr);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    // The child gets a separate process group, since Ctrl-C is not meant for it.
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    int error = posix_spawn(&child_, words[0], &files, &attributes, words.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    socket_ = ends[0];
    if (error != 0) close(socket_), Fail();
  }

  Dissection(const Dissection&) = delete;

  ~Dissection() {
    close(socket_);
    while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) {}
  }

  // Returns the place of each vertex. The graph is in compressed rows, symmetric, and has no loops.
  std::vector<int32_t> Places(int32_t size, int32_t* starts, int32_t* neighbours) {
    auto write = [&](char* at, size_t bytes) { return send(socket_, at, bytes, MSG_NOSIGNAL); };
    auto read = [&](char* at, size_t bytes) { return recv(socket_, at, bytes, 0); };
    std::vector<int32_t> places(size);
    Transfer(write, &size, 1);
    Transfer(write, starts, size + 1);
    Transfer(write, neighbours, starts[size]);
    Transfer(read, places.data(), size);
    return places;
  }

 private:
  [[noreturn]] static void Fail() {
    throw std::runtime_error(
        "the process in which METIS orders this matrix did not start, or was ended. It needs "
        "memory, and permission to start " + dissection_command[0] + ". Provide those, and call again.");
  }

  template <typename Step>
  static void Transfer(Step step, int32_t* numbers, size_t count) {
    char *at = reinterpret_cast<char*>(numbers), *end = at + count * sizeof(int32_t);
    while (at < end) {
      ssize_t done = step(at, end - at);
      if (done > 0) at += done;
      else if (done == 0 || errno != EINTR) Fail();
    }
  }

  pid_t child_;
  int socket_;
};

}  // namespace sparse_jit
