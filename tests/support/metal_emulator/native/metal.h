// Makes clang read Metal as C++. It comes before every shader, in place of Apple's headers.
#pragma once
#pragma clang system_header  // may use C++17, which a shader may not

#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread __attribute__((unused))  // changes no type, but leaves a mark in the syntax tree
#define kernel
#define METAL_FUNC inline

#include "entry.h"
#include "math.h"
#include "simdgroup.h"
