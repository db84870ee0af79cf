#pragma once

#ifndef SWIG
#include "facade.hpp"
#endif
