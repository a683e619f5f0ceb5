// The control groups of this process, through which a container limits its time and its memory.
#pragma once

#include <fstream>
#include <string>
#include <vector>

namespace sparse_jit {

// Returns the folder of each group and of each group above it. Any of them may set a limit.
inline std::vector<std::string> ControlGroups(const std::string& root) {
  std::vector<std::string> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // number:controllers:path
    size_t first = line.find(':') + 1, second = line.find(':', first);
    if (second == line.npos) continue;
    std::string mount = root + "/sys/fs/cgroup/" + line.substr(first, second - first);
    for (size_t end = line.size(); end != line.npos && end > second; end = line.rfind('/', end - 1))
      folders.push_back(mount + line.substr(second + 1, end - second - 1));
  }
  return folders;
}

}  // namespace sparse_jit
