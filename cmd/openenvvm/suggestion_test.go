package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// checkCommand reports arguments that the command line would refuse, or that are only placeholders.
func checkCommand(args []string) error {
	cmd, rest, err := newRootCommand(&app{}).Find(args)
	if err != nil {
		return err
	}
	cmd.InitDefaultHelpFlag()
	if err := cmd.ParseFlags(rest); err != nil || cmd.Flags().Changed("help") {
		return err
	}
	if placeholder := regexp.MustCompile(`\b[A-Z]{2,}\b`).FindString(strings.Join(args, " ")); placeholder != "" {
		return fmt.Errorf("%s is a placeholder", placeholder)
	}
	return cmd.ValidateArgs(cmd.Flags().Args())
}

// suggestionsIn returns the arguments of each openenvvm command that a string quotes, or that a call to package shell builds.
func suggestionsIn(node ast.Node) (commands [][]string) {
	switch node := node.(type) {
	case *ast.BasicLit:
		text, _ := strconv.Unquote(node.Value)
		for _, match := range regexp.MustCompile(`"(?:sudo )?openenvvm ([^"]*)"`).FindAllStringSubmatch(text, -1) {
			commands = append(commands, strings.Fields(match[1]))
		}
	case *ast.CallExpr:
		function, isSelector := node.Fun.(*ast.SelectorExpr)
		if !isSelector || fmt.Sprint(function.X) != "shell" || !strings.HasPrefix(function.Sel.Name, "Self") {
			return nil
		}
		var args []string
		for i, arg := range node.Args {
			word := "value"
			if literal, isLiteral := arg.(*ast.BasicLit); isLiteral {
				word, _ = strconv.Unquote(literal.Value)
			} else if i == 0 {
				return nil // the verb is known only when it runs
			}
			args = append(args, word)
		}
		commands = append(commands, args)
	}
	return commands
}

func TestEverySuggestedCommandIsWhole(t *testing.T) {
	checked, files := 0, token.NewFileSet()
	visit := func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, 0)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			for _, args := range suggestionsIn(node) {
				checked++
				if err := checkCommand(args); err != nil {
					t.Errorf("%s suggests %q: %v", files.Position(node.Pos()), args, err)
				}
			}
		}
		return nil
	}
	for _, root := range []string{".", "../../internal"} {
		if err := filepath.WalkDir(root, visit); err != nil {
			t.Fatal(err)
		}
	}
	if checked < 10 {
		t.Errorf("only %d suggestions were found", checked)
	}
}
