# The C++ package, for find_package(moefuse). Every dependency is private, so the exported targets are the whole config.
include(CMakePackageConfigHelpers)

# One search path serves the build folder and the installation. To change it when installing, CMake would pad the
# built one with empty entries, which make the loader search the working directory.
set_target_properties(moefuse moefuse_cli PROPERTIES
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moefuse)
install(TARGETS moefuse moefuse_cli EXPORT moefuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moefuse TYPE INCLUDE)
install(EXPORT moefuse FILE moefuse-config.cmake NAMESPACE moefuse:: DESTINATION ${package_dir})
write_basic_package_version_file(moefuse-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moefuse-config-version.cmake DESTINATION ${package_dir})
