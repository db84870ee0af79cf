#include "graph_facade.hpp"
