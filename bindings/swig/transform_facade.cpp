#include "transform_facade.hpp"
