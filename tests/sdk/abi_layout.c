/* Pins the ABI on 64-bit machines, and shows that its headers are plain C11. A new field adds a line; no line
 * ever changes. */
#include <drawbar/abi/base.h>
#include <drawbar/abi/communication.h>
#include <drawbar/abi/curriculum.h>
#include <drawbar/abi/host.h>
#include <drawbar/abi/layer.h>
#include <drawbar/abi/optimizer.h>
#include <drawbar/abi/plugin.h>
#include <drawbar/abi/precision.h>
#include <drawbar/abi/random.h>
#include <drawbar/abi/scheduler.h>
#include <drawbar/abi/sharding.h>

#define PIN(type, field, offset) _Static_assert(offsetof(type, field) == (offset), #type "." #field " has moved")
#define FREEZE(type, size) _Static_assert(sizeof(type) == (size), #type " has no struct_size, so it cannot grow")

PIN(drawbar_status, code, 0);
PIN(drawbar_status, message, 8);
FREEZE(drawbar_status, 16);

PIN(drawbar_device, type, 0);
PIN(drawbar_device, index, 4);
FREEZE(drawbar_device, 8);

PIN(drawbar_buffer, data, 0);
PIN(drawbar_buffer, count, 8);
PIN(drawbar_buffer, type, 16);
PIN(drawbar_buffer, device, 20);
FREEZE(drawbar_buffer, 32);

PIN(drawbar_matrix, buffer, 0);
PIN(drawbar_matrix, rows, 32);
PIN(drawbar_matrix, width, 40);
PIN(drawbar_matrix, stride, 48);
FREEZE(drawbar_matrix, 56);

PIN(drawbar_parameter, struct_size, 0);
PIN(drawbar_parameter, name, 8);
PIN(drawbar_parameter, shape, 16);
PIN(drawbar_parameter, dimensions, 24);
PIN(drawbar_parameter, count, 32);

PIN(drawbar_matmul, struct_size, 0);
PIN(drawbar_matmul, a, 8);
PIN(drawbar_matmul, b, 40);
PIN(drawbar_matmul, c, 72);
PIN(drawbar_matmul, rows, 104);
PIN(drawbar_matmul, columns, 112);
PIN(drawbar_matmul, inner, 120);
PIN(drawbar_matmul, a_is_transposed, 128);
PIN(drawbar_matmul, b_is_transposed, 132);
PIN(drawbar_matmul, alpha, 136);
PIN(drawbar_matmul, beta, 140);

PIN(drawbar_row_mix, struct_size, 0);
PIN(drawbar_row_mix, to, 8);
PIN(drawbar_row_mix, from, 64);
PIN(drawbar_row_mix, starts, 120);
PIN(drawbar_row_mix, sources, 128);
PIN(drawbar_row_mix, weights, 136);

PIN(drawbar_row_products, struct_size, 0);
PIN(drawbar_row_products, a, 8);
PIN(drawbar_row_products, b, 64);
PIN(drawbar_row_products, a_rows, 120);
PIN(drawbar_row_products, b_rows, 128);
PIN(drawbar_row_products, products, 136);
PIN(drawbar_row_products, count, 144);

PIN(drawbar_qr, struct_size, 0);
PIN(drawbar_qr, a, 8);
PIN(drawbar_qr, q, 40);
PIN(drawbar_qr, r, 72);
PIN(drawbar_qr, rows, 104);
PIN(drawbar_qr, columns, 112);

PIN(drawbar_eigen, struct_size, 0);
PIN(drawbar_eigen, a, 8);
PIN(drawbar_eigen, vectors, 40);
PIN(drawbar_eigen, values, 72);
PIN(drawbar_eigen, size, 104);

PIN(drawbar_host, struct_size, 0);
PIN(drawbar_host, warn, 8);
PIN(drawbar_host, parallel_for, 16);
PIN(drawbar_host, has_fast_matmul, 24);
PIN(drawbar_host, matmul, 32);
PIN(drawbar_host, mix_rows, 40);
PIN(drawbar_host, multiply_rows, 48);
PIN(drawbar_host, qr, 56);
PIN(drawbar_host, symmetric_eigen, 64);
PIN(drawbar_host, scratch, 72);
PIN(drawbar_host, fail, 80);

PIN(drawbar_option, struct_size, 0);
PIN(drawbar_option, name, 8);
PIN(drawbar_option, type, 16);
PIN(drawbar_option, default_json, 24);
PIN(drawbar_option, range, 32);
PIN(drawbar_option, help, 40);

PIN(drawbar_value, struct_size, 0);
PIN(drawbar_value, name, 8);
PIN(drawbar_value, is_set, 16);
PIN(drawbar_value, number, 24);
PIN(drawbar_value, text, 32);
PIN(drawbar_value, numbers, 40);
PIN(drawbar_value, count, 48);

PIN(drawbar_setup, struct_size, 0);
PIN(drawbar_setup, host, 8);
PIN(drawbar_setup, options, 16);

PIN(drawbar_plugin, struct_size, 0);
PIN(drawbar_plugin, abi_major, 8);
PIN(drawbar_plugin, abi_minor, 12);
PIN(drawbar_plugin, kind, 16);
PIN(drawbar_plugin, name, 24);
PIN(drawbar_plugin, version, 32);
PIN(drawbar_plugin, summary, 40);
PIN(drawbar_plugin, capabilities, 48);
PIN(drawbar_plugin, options, 56);
PIN(drawbar_plugin, create, 64);
PIN(drawbar_plugin, destroy, 72);
PIN(drawbar_plugin, functions, 80);
PIN(drawbar_plugin, probe, 88);

PIN(drawbar_collective, struct_size, 0);
PIN(drawbar_collective, kind, 8);
PIN(drawbar_collective, tag, 16);
PIN(drawbar_collective, send, 24);
PIN(drawbar_collective, receive, 56);
PIN(drawbar_collective, reduction, 88);
PIN(drawbar_collective, root, 92);
PIN(drawbar_collective, send_counts, 96);
PIN(drawbar_collective, receive_counts, 104);
PIN(drawbar_collective, stream, 112);

PIN(drawbar_world, struct_size, 0);
PIN(drawbar_world, rank, 8);
PIN(drawbar_world, size, 12);
PIN(drawbar_world, local_rank, 16);
PIN(drawbar_world, local_size, 20);
PIN(drawbar_world, id, 24);
PIN(drawbar_world, departed_rank, 32);
PIN(drawbar_world, device, 40);
PIN(drawbar_world, share, 48);

PIN(drawbar_communication, struct_size, 0);
PIN(drawbar_communication, join, 8);
PIN(drawbar_communication, split, 16);
PIN(drawbar_communication, start, 24);
PIN(drawbar_communication, test, 32);
PIN(drawbar_communication, wait, 40);
PIN(drawbar_communication, allocate, 48);
PIN(drawbar_communication, release, 56);

PIN(drawbar_lesson, struct_size, 0);
PIN(drawbar_lesson, step, 8);
PIN(drawbar_lesson, min_difficulty, 16);
PIN(drawbar_lesson, max_difficulty, 24);
PIN(drawbar_lesson, difficulty, 32);

PIN(drawbar_curriculum, struct_size, 0);
PIN(drawbar_curriculum, difficulty, 8);

PIN(drawbar_tensor, struct_size, 0);
PIN(drawbar_tensor, buffer, 8);
PIN(drawbar_tensor, shape, 40);
PIN(drawbar_tensor, dimensions, 48);
PIN(drawbar_tensor, needs_gradient, 56);

PIN(drawbar_tensors, items, 0);
PIN(drawbar_tensors, count, 8);
FREEZE(drawbar_tensors, 16);

PIN(drawbar_layer_host, struct_size, 0);
PIN(drawbar_layer_host, make, 8);
PIN(drawbar_layer_host, give, 16);
PIN(drawbar_layer_host, keep, 24);
PIN(drawbar_layer_host, exchange, 32);
PIN(drawbar_layer_host, random, 40);

PIN(drawbar_call, struct_size, 0);
PIN(drawbar_call, host, 8);
PIN(drawbar_call, frame, 16);
PIN(drawbar_call, rank, 24);
PIN(drawbar_call, size, 28);
PIN(drawbar_call, is_training, 32);
PIN(drawbar_call, inputs, 40);
PIN(drawbar_call, kept, 56);
PIN(drawbar_call, gradients, 72);
PIN(drawbar_call, stream, 88);

PIN(drawbar_operation, struct_size, 0);
PIN(drawbar_operation, name, 8);
PIN(drawbar_operation, forward, 16);
PIN(drawbar_operation, backward, 24);
PIN(drawbar_operation, sample, 32);

PIN(drawbar_layer, struct_size, 0);
PIN(drawbar_layer, operations, 8);

PIN(drawbar_slot, struct_size, 0);
PIN(drawbar_slot, name, 8);
PIN(drawbar_slot, extent, 16);
PIN(drawbar_slot, type, 24);

PIN(drawbar_step, struct_size, 0);
PIN(drawbar_step, host, 8);
PIN(drawbar_step, number, 16);
PIN(drawbar_step, options, 24);
PIN(drawbar_step, gradient_scale, 32);
PIN(drawbar_step, device, 36);
PIN(drawbar_step, stream, 48);
PIN(drawbar_step, round, 56);
PIN(drawbar_step, model_state, 64);

PIN(drawbar_tile, struct_size, 0);
PIN(drawbar_tile, parameter, 8);
PIN(drawbar_tile, offset, 16);
PIN(drawbar_tile, count, 24);
PIN(drawbar_tile, gradient, 32);
PIN(drawbar_tile, weight, 40);
PIN(drawbar_tile, state, 48);
PIN(drawbar_tile, sums, 56);

PIN(drawbar_slice, struct_size, 0);
PIN(drawbar_slice, parameter, 8);
PIN(drawbar_slice, offset, 16);
PIN(drawbar_slice, count, 24);
PIN(drawbar_slice, gradient, 32);
PIN(drawbar_slice, master, 64);
PIN(drawbar_slice, weight, 72);
PIN(drawbar_slice, state, 104);
PIN(drawbar_slice, sums, 112);
PIN(drawbar_slice, row_width, 120);
PIN(drawbar_slice, rows, 128);
PIN(drawbar_slice, row_count, 136);

PIN(drawbar_needs, struct_size, 0);
PIN(drawbar_needs, whole, 8);
PIN(drawbar_needs, unused_slots, 12);
PIN(drawbar_needs, alignment, 16);
PIN(drawbar_needs, extra_sums, 24);
PIN(drawbar_needs, slot_counts, 32);
PIN(drawbar_needs, no_master, 160);

PIN(drawbar_optimizer, struct_size, 0);
PIN(drawbar_optimizer, state_schema, 8);
PIN(drawbar_optimizer, slots, 16);
PIN(drawbar_optimizer, sum_count, 24);
PIN(drawbar_optimizer, update_tile, 32);
PIN(drawbar_optimizer, measure_tile, 40);
PIN(drawbar_optimizer, update_slices, 48);
PIN(drawbar_optimizer, measure_slices, 56);
PIN(drawbar_optimizer, combine, 64);
PIN(drawbar_optimizer, describe_needs, 72);
PIN(drawbar_optimizer, rounds, 80);
PIN(drawbar_optimizer, model_state_count, 84);
PIN(drawbar_optimizer, combine_model, 88);
PIN(drawbar_optimizer, evaluation_weights, 96);

PIN(drawbar_types, struct_size, 0);
PIN(drawbar_types, weight, 8);
PIN(drawbar_types, compute, 12);
PIN(drawbar_types, accumulation, 16);
PIN(drawbar_types, reduction, 20);

PIN(drawbar_precision, struct_size, 0);
PIN(drawbar_precision, choose_types, 8);
PIN(drawbar_precision, loss_scale, 16);
PIN(drawbar_precision, judge_step, 24);
PIN(drawbar_precision, state_count, 32);
PIN(drawbar_precision, save, 40);
PIN(drawbar_precision, load, 48);

PIN(drawbar_rates, struct_size, 0);
PIN(drawbar_rates, step, 8);
PIN(drawbar_rates, group, 16);
PIN(drawbar_rates, group_count, 24);
PIN(drawbar_rates, lr, 32);
PIN(drawbar_rates, beta1, 40);
PIN(drawbar_rates, beta2, 48);

PIN(drawbar_scheduler, struct_size, 0);
PIN(drawbar_scheduler, schedule, 8);

PIN(drawbar_claim, struct_size, 0);
PIN(drawbar_claim, parameter, 8);
PIN(drawbar_claim, offset, 16);
PIN(drawbar_claim, primary, 24);
PIN(drawbar_claim, weight, 32);
PIN(drawbar_claim, gradient, 64);
PIN(drawbar_claim, is_copy, 96);

PIN(drawbar_sharding_host, struct_size, 0);
PIN(drawbar_sharding_host, engine, 8);
PIN(drawbar_sharding_host, allocate, 16);
PIN(drawbar_sharding_host, release, 24);
PIN(drawbar_sharding_host, zero, 32);
PIN(drawbar_sharding_host, copy, 40);
PIN(drawbar_sharding_host, place_weight, 48);
PIN(drawbar_sharding_host, claim, 56);
PIN(drawbar_sharding_host, read_gradient, 64);
PIN(drawbar_sharding_host, drop_gradient, 72);
PIN(drawbar_sharding_host, start, 80);
PIN(drawbar_sharding_host, test, 88);
PIN(drawbar_sharding_host, wait, 96);
PIN(drawbar_sharding_host, withdraw_weight, 104);
PIN(drawbar_sharding_host, restore_weight, 112);
PIN(drawbar_sharding_host, split, 120);

PIN(drawbar_replicas, struct_size, 0);
PIN(drawbar_replicas, rank, 8);
PIN(drawbar_replicas, size, 12);
PIN(drawbar_replicas, parameters, 16);
PIN(drawbar_replicas, parameter_count, 24);
PIN(drawbar_replicas, gradient_channel, 32);
PIN(drawbar_replicas, weight_channel, 40);
PIN(drawbar_replicas, world_ranks, 48);

PIN(drawbar_unit, struct_size, 0);
PIN(drawbar_unit, name, 8);
PIN(drawbar_unit, parameters, 16);
PIN(drawbar_unit, parameter_count, 24);

PIN(drawbar_plan, struct_size, 0);
PIN(drawbar_plan, host, 8);
PIN(drawbar_plan, types, 16);
PIN(drawbar_plan, parameters, 24);
PIN(drawbar_plan, parameter_count, 32);
PIN(drawbar_plan, replicas, 40);
PIN(drawbar_plan, replicas_count, 48);
PIN(drawbar_plan, units, 56);
PIN(drawbar_plan, unit_count, 64);
PIN(drawbar_plan, device, 72);
PIN(drawbar_plan, is_frozen, 80);

PIN(drawbar_sharding, struct_size, 0);
PIN(drawbar_sharding, plan, 8);
PIN(drawbar_sharding, backward_begin, 16);
PIN(drawbar_sharding, gradient_ready, 24);
PIN(drawbar_sharding, backward_end, 32);
PIN(drawbar_sharding, publish, 40);
PIN(drawbar_sharding, unit_enter, 48);
PIN(drawbar_sharding, unit_exit, 56);
