cmake_minimum_required(VERSION 3.16)
project(consumer C CXX)
find_package(sgemm_bi 0.2 REQUIRED)

add_executable(from_c consumer.c)
target_link_libraries(from_c sgemm_bi::sgemm_bi)
add_executable(from_cpp consumer.cpp)
target_link_libraries(from_cpp sgemm_bi::sgemm_bi_static)
