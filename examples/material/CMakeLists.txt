cmake_minimum_required(VERSION 3.16)
project(material Fortran)

find_package(Batchlift REQUIRED)
add_executable(tangent tangent.f90)
target_link_libraries(tangent PRIVATE Batchlift::fortran)
