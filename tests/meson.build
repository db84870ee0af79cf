gtest = [dependency('gtest', main: true), dependency('gmock')]
subdir('cpp')
subdir('cpp/graph')
subdir('cpp/transform')
subdir('fuzz')
