// A small launcher for these tests. Unlike Drawbar's own, it lets the other ranks go on when one exits.
#pragma once

#include <doctest/doctest.h>
#include <drawbar/abi/communication.h>

#include <functional>

namespace drawbar::test {

// Runs `body` in that many processes, rank r on GPU r. Its failed checks, exceptions and hangs fail the test.
void on_ranks(int ranks, const std::function<void(drawbar_world)>& body);

// Synchronizes the ranks without going through the plugin. Signals are numbered upwards from 1.
void give_signal(int number);
void await_signal(int number);

}  // namespace drawbar::test
