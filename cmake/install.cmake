# The C++ package, for find_package(moefuse). Every dependency is private, so the exported targets are the whole config.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moefuse)
install(TARGETS moefuse moefuse_cli EXPORT moefuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moefuse TYPE INCLUDE)
install(EXPORT moefuse FILE moefuse-config.cmake NAMESPACE moefuse:: DESTINATION ${package_dir})
write_basic_package_version_file(moefuse-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moefuse-config-version.cmake DESTINATION ${package_dir})
